"""What a strategy declares that a request can need."""

from dataclasses import dataclass

from decodelab.engine.base import checks


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """The most that one request can need. It fails if its strategy passes them."""

    rows: int
    """Rows scored in one step."""
    outputs: int = 1
    """How many finished branches the result holds: those with the best scores."""
    parked: int = 0
    """Rows held without being scored."""
    chain: int = 1
    """Tokens that one step may add to a path, by hanging branches on each other."""
    nodes: int | None = None
    """Distinct scored tokens on the paths of all rows at once. The default, rows that share nothing, always holds."""
    shrinks: bool = False
    """Whether each finished branch gives up a row for good, which frees its share of the batch and the pool."""
    lanes: bool = False
    """Whether branch i of every step adds a token to output i for good. Such outputs stream, and keep their order.

    With a `chain`, that holds for the first `outputs` branches, which settle their ancestors too; the rest are guesses.
    """
    independent: bool = False
    """Whether no output depends on another, so that each can start, wait and be preempted alone. It implies `lanes`."""
    lockstep: bool = False
    """Whether its rows all have one length and stand in HF's order, so that HF's processors can get HF's shapes."""
    reads_prompt: bool = False
    """Whether it uses `rows.prompt`."""
    reads_hidden: bool = False
    """Whether it uses `rows.hidden`."""
    calls_host: bool = False
    """Whether it uses `rows.on_host`. Only a capturable strategy must say so."""

    def __post_init__(self) -> None:
        for name, least in ("rows", 1), ("outputs", 1), ("parked", 0), ("chain", 1):
            object.__setattr__(self, name, checks.integer(f"Bounds.{name}", getattr(self, name), least))
        if self.nodes is not None:
            object.__setattr__(self, "nodes", checks.integer("Bounds.nodes", self.nodes, 0))
        for name in ("shrinks", "lanes", "independent", "lockstep", "reads_prompt", "reads_hidden", "calls_host"):
            checks.boolean(f"Bounds.{name}", getattr(self, name))
        object.__setattr__(self, "lanes", self.lanes or self.independent)
        if (self.lanes and self.parked) or (self.lockstep and (self.parked or self.chain > 1)):
            raise ValueError("Bounds.lanes and Bounds.lockstep rule out parked rows, and lockstep rules out chains")

    @property
    def as_in_hf(self) -> bool:
        return (self.lanes or self.lockstep) and self.chain == 1

    @property
    def _guesses(self) -> bool:
        return self.lanes and self.chain > 1
