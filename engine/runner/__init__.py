"""A model with its cache: the prefill and decoding passes."""
