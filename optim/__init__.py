"""Optimizers and wrappers for 16-bit training."""

from .lars import LarsState, lars_momentum

__all__ = ["LarsState", "lars_momentum"]
