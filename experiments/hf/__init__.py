"""HF `generate`, as the reference that results are compared with."""
