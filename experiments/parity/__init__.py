"""Checking the engine's outputs against HF's."""
