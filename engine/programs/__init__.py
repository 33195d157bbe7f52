"""Running programs: coroutines whose spans are requests of the loop."""
