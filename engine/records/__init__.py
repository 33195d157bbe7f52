"""What the host reads back of each step, and keeps of it."""
