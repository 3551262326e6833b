"""Rewrites: each swaps a subgraph for a faster equivalent, once it has proved that it may."""
