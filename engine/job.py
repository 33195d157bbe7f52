"""A request inside the engine: checked, tokenised, and with what the host knows of its progress."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from decodelab.engine.blocks import Lease, blocks_for
from decodelab.engine.options import Options
from decodelab.engine.request import Request

if TYPE_CHECKING:
    from decodelab.engine.strategy import Bounds, Strategy


@dataclass(eq=False)
class Job:
    index: int  # its position in the call
    id: str
    request: Request
    prompt: list[int]
    strategy: "Strategy"
    bounds: "Bounds"
    options: Options
    seed: int
    block_size: int
    error: str | None = None
    criteria: tuple[Callable, ...] = ()  # its stopping criteria, with the one for its stop strings
    memory: dict[Hashable, Any] = field(default_factory=dict)  # what callbacks.py keeps between steps

    # Given on admission. The lease holds the prompt's blocks, then the tail's.
    lease: Lease = field(default_factory=lambda: Lease(0))
    rows: list[int] = field(default_factory=list)

    steps: int = 0  # launched
    in_flight: int = 0  # launched, and not yet read back

    # As of the latest step read back.
    live: int = 1
    finished: int = 0
    tail_slots: int = 1
    idle_steps: int = 0

    @property
    def capturable(self) -> bool:
        return self.strategy.capturable and not self.options.calls_python

    @property
    def width(self) -> int:
        return self.bounds.rows + self.bounds.parked

    @property
    def most_live(self) -> int:
        """The most rows that any later step can score."""
        return self.bounds.rows - self.finished * self.bounds.shrinks

    @property
    def prompt_blocks(self) -> int:
        """The prompt's last token is not here: it starts the tail."""
        return blocks_for(len(self.prompt) - 1, self.block_size)

    @property
    def most_blocks(self) -> int:
        """The most that it can need from here on."""
        nodes = (self.most_live + self.bounds.parked) * self.options.max_new_tokens
        if self.bounds.nodes is not None:
            nodes = min(nodes, self.bounds.nodes)
        return self.prompt_blocks + blocks_for(1 + nodes, self.block_size)
