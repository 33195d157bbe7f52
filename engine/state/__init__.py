"""The rows of running requests, and their logits, on the device."""
