"""A matmul that evaluates formulas in its epilogue, and the activation functions that use it."""
