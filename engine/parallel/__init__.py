"""Tensor parallelism: rank 0 runs the engine, and the other ranks repeat its passes on their shares of the model."""
