"""Adapting transformers' models to paged attention and fused layers."""
