"""Rounding sizes. Triton's own functions for this take microseconds, which add up over the launches of a pass."""


def ceil_div(size: int, piece: int) -> int:
    return -(-size // piece)


def power_of_two(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()
