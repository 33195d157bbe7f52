"""Hydra's config, checked and turned into settings."""
