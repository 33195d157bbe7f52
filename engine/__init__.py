"""The strategy protocol, the scheduler, the paged cache, the model runner and logit processing."""
