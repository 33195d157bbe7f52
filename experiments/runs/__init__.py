"""Run folders: writing and resuming them, and recording what made them."""
