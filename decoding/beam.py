"""What the beam searches have in common."""

from torch import Tensor

from decodelab.engine import checks
from decodelab.engine.rows import Rows


def check_widths(num_beams: int, num_return_sequences: int) -> None:
    checks.integer("num_beams", num_beams, 1)
    if checks.integer("num_return_sequences", num_return_sequences, 1) > num_beams:
        raise ValueError(f"num_return_sequences ({num_return_sequences}) must be at most num_beams ({num_beams})")


def best_extensions(rows: Rows, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Totals, parents and tokens, each [requests, k] and best first.

    As in HF, the processors act on log-probabilities, and nothing is renormalised after them.
    """
    return rows.best(rows.process(rows.log_softmax(), inplace=True), k)
