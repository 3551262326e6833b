"""Optimizers and wrappers for 16-bit training."""
