"""What transformers' architectures leave to their masks, their caches or the order of a pass's tokens."""
