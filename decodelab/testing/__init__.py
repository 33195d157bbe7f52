"""Tools for trying a strategy out: `check_strategy`, and small models."""
