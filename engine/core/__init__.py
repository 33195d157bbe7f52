"""`Engine` and its loop: from a call's arguments to jobs, and from their steps to results."""
