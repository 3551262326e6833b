"""An activation function in the epilogues of the matmuls beside it."""
