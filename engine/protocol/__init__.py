"""What a strategy sees of a step, and what it returns."""
