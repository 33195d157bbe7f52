"""One step: the forward pass, the strategies, and the fork into the next rows."""
