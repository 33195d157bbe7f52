"""The strategy protocol, the scheduler, the paged cache and the model runner. `decodelab` exports what is public."""
