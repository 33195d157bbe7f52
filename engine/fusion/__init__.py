"""Finding what a model's modules compute, and replacing those that the fused kernels can do."""
