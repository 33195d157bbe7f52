"""What the beam searches have in common."""

from decodelab.engine.base import checks


def check_widths(num_beams: int, num_return_sequences: int) -> None:
    checks.integer("num_beams", num_beams, 1)
    if checks.integer("num_return_sequences", num_return_sequences, 1) > num_beams:
        raise ValueError(f"num_return_sequences ({num_return_sequences}) must be at most num_beams ({num_beams})")
