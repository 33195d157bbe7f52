"""The drop-in for transformers' `generate`."""
