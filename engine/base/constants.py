"""Values that every layer of the engine shares."""

KEEP = -1
"""As a branch's token: carry the parent row over as it is."""
