"""Reading prompts and references from files and data sets."""
