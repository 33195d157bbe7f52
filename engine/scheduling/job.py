"""A request as the scheduler sees it, and its jobs: the parts of it that start, wait and end by themselves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from decodelab.engine.inputs.media import Features
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.kv.allocator import blocks_for
from decodelab.engine.kv.block_table import SequenceBlocks, TailBlocks
from decodelab.engine.kv.generated import Generated, Handle
from decodelab.engine.results.result import Stats
from decodelab.engine.runner.runner import Runner
from decodelab.kernels.sizes import power_of_two


@dataclass(eq=False, slots=True)
class Walk:
    """A span that shows the best next tokens after each step, and lasts while its program picks one before the next.

    It is also the `Handle` on its keys, which others get once it has ended.
    """

    next: int | None = None  # its program sets this, on any thread
    tokens: list[int] = field(default_factory=list)  # that the loop has taken
    handle: Handle | None = None

    def __call__(self) -> Generated | None:
        return self.handle() if self.handle else None


@dataclass(eq=False, kw_only=True)
class OpenRequest(RequestSpec):
    runner: Runner
    companions: Mapping[str, Runner]
    companion_ids: dict[str, list[int]] = field(default_factory=dict)  # of those with a prompt of their own
    stats: Stats  # of its call
    error_at_limit: str | None = None  # if its limit is a context that an output must not reach
    # Of a span. Where the engine shares no blocks between requests, those of one program are found by its `salt`.
    salt: bytes | None = None
    continues: Handle | None = None
    earlier_steps: int = 0  # that its path has taken
    walk: Walk | None = None

    jobs: dict["Job", None] = field(default_factory=dict)  # those that have not ended
    # One for each of `runners`. All its jobs share them, from the first one's start for as long as any holds blocks.
    prompts: list[SequenceBlocks] = field(default_factory=list)
    holders: int = 0  # its jobs that hold blocks
    cached_tokens: int | None = None  # known once it has been admitted
    first_token_at: float | None = None

    @property
    def runners(self) -> list[Runner]:
        return [self.runner, *self.companions.values()]

    @property
    def capturable(self) -> bool:
        """Callbacks run between a step's graphs, unless the host must wait to learn which guesses they may see."""
        return self.stepper.capturable and not (self.calls_python and self.bounds._guesses)

    @property
    def runs_users_code(self) -> bool:
        """Whether its steps may raise an exception of the caller's own."""
        return bool(
            not self.stepper.capturable or self.bounds.calls_host or self.options.has_callbacks or self.lockstep
        )

    @cached_property
    def prompt_width(self) -> int:
        """The width of a table that holds any of its prompts' blocks, rounded up so that steps share their graphs."""
        longest = max(map(len, (self.source, self.prompt, *self.companion_ids.values())))
        return power_of_two(max(64, blocks_for(longest, self.runner.cache.block_size)))

    def input_of(self, runner: Runner) -> tuple[np.ndarray, np.ndarray]:
        """What its encoder reads, and what its decoder starts from."""
        source, prompt = self.ids[: len(self.source)], self.ids[len(self.source) :]
        for name, own in self.companion_ids.items():
            if self.companions[name] is runner:
                ids = np.array(own, np.int32)
                return (ids, prompt) if self.source else (source, ids)
        return source, prompt

    def features_of(self, runner: Runner) -> Features | None:
        """A companion that has a prompt of its own gets none."""
        apart = any(self.companions[name] is runner for name in self.companion_ids)
        return None if apart else self.features_for(runner.model)

    def paths_for(self, runner: Runner, tokens: np.ndarray) -> np.ndarray:
        """`tokens` [..., span] of the row table as `runner` reads them: from its own prompt, and in its vocabulary."""
        paths = tokens.copy()
        paths[..., 0] = self.input_of(runner)[1][-1]
        return paths.clip(max=runner.model.vocab - 1)

    def close_prompts(self) -> None:
        for prompt in self.prompts:
            prompt.close()
        self.prompts = []


@dataclass(eq=False, slots=True)
class Job:
    """One independent sample or, under any other strategy, the whole request. Its progress is in its `Roster`."""

    request: OpenRequest
    sample: int
    serial: int  # in the order of arrival, from 1
    line: int = 0  # in its roster, once it has started
    rows: list[int] = field(default_factory=list)  # of the row table; a preempted job keeps them
    tails: list[TailBlocks] = field(default_factory=list)  # one for each runner, while it holds blocks
    preempted: bool = False  # at any time so far

    given: Mapping[int, list[int]] = field(default_factory=dict)  # what is left of `Branches.then`, by branch
    appending: bool = False  # whether its latest step appended such tokens
    idle_steps: int = 0

    def blocks(self) -> Iterator[list[int]]:
        """Its tail blocks in each pool, as the row table orders them."""
        return (blocks for tail in self.tails for blocks in tail.blocks)
