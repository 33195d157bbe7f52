"""Which requests run: admission, preemption and the sizes of the pools."""
