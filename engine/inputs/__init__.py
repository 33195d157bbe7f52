"""What a caller gives: requests, prompts and options."""
