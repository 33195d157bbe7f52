"""The ways in which `check_strategy` runs a strategy: batched, alone, without a cache, preempted and nudged."""

import math
import os
import traceback
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch

from decodelab.engine.core.engine_core import EngineCore
from decodelab.engine.core.loop import Loop
from decodelab.engine.engine import Engine
from decodelab.engine.inputs.request import Request
from decodelab.engine.kv.pool import Pool
from decodelab.engine.models import support
from decodelab.engine.models.shallow_copy import shallow_copy
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.result import Result
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.job import Job
from decodelab.engine.scheduling.roster import Roster
from decodelab.engine.scheduling.scheduler import Scheduler

_BLOCK_SIZE = 4
_NUDGE = 1e-3  # its relative size, far above rounding


class Failed(Exception):
    """Its text follows the strategy's name."""


class _Preempting(Scheduler):
    """Acts now and then as if the pool were short, which under loose `Bounds` no real pool would be.

    After steps 1, 4, 9 and so on, all jobs but the oldest sit out a step, and so also fall out of step with it.
    """

    def __init__(self, plain: Scheduler) -> None:
        vars(self).update(vars(plain))
        self._steps = -1
        self._room = math.inf  # how many jobs may run

    def admit(self) -> list[Job]:
        admitted = super().admit()
        self._steps += 1
        due = self._steps and math.isqrt(self._steps) ** 2 == self._steps and not admitted
        self._room = int(len(self.running) > 1) if due else math.inf
        return admitted

    def supply(self, rosters: Iterable[Roster]) -> bool:
        return len(self.running) <= self._room and super().supply(rosters)

    def relieve(self) -> bool:
        if len(self.running) <= self._room:
            return super().relieve()
        self.preempt(next(reversed(self.running)))
        return True


class Harness:
    """One strategy, its requests and a model, run in different ways."""

    def __init__(self, strategy: Strategy, requests: list[Request], model: Any, tokenizer: Any) -> None:
        self.strategy, self.requests, self.model, self.tokenizer = strategy, requests, model, tokenizer
        self.engine = Engine(model, tokenizer, block_size=_BLOCK_SIZE)

    @property
    def pools(self) -> list[Pool]:
        core = self.engine._core
        return [pool for runner in filter(None, [core.runner, *core.companions.runners]) for pool in runner.cache.pools]

    def run(self, requests: Sequence[Request], engine: Engine | None = None) -> list[Result]:
        try:
            return (engine or self.engine).generate(requests, self.strategy, seed=0)
        except Exception as error:
            raise Failed(f"raised {type(error).__name__}{_origin(self.strategy, error)}: {error}") from error

    @cached_property
    def batched(self) -> list[Result]:
        return self.run(self.requests)

    def alone(self) -> list[Result]:
        return [result for request in self.requests for result in self.run([request])]

    def cache_free(self) -> list[Result]:
        return self.run(self.requests, Engine(self.model, self.tokenizer, backend="cache_free"))

    def preempted(self) -> list[Result]:
        core = self.engine._core

        def preempting(runner: Runner) -> Loop:
            loop = EngineCore._loop_for(core, runner)
            if not (loop.calls or isinstance(loop.scheduler, _Preempting)):
                loop.scheduler = _Preempting(loop.scheduler)
            return loop

        core._loop_for = preempting  # type: ignore[method-assign]
        try:
            return self.run(self.requests)
        finally:
            del core._loop_for
            core.loops.clear()

    def nudged(self, seed: int) -> "Harness":
        """With slightly other embeddings, in and out. The caller's model stays as it is."""
        model, generator = shallow_copy(support.unwrapped(self.model)), torch.Generator().manual_seed(seed)
        for part in (*model.get_input_embeddings().modules(), *model.get_output_embeddings().modules()):
            for name, weight in list(part.named_parameters(recurse=False)):
                noise = torch.randn(weight.shape, generator=generator, device="cpu").to(weight)
                setattr(part, name, torch.nn.Parameter(weight.detach() * (1 + _NUDGE * noise)))
        return Harness(self.strategy, self.requests, model, self.tokenizer)


def _origin(strategy: Strategy, error: Exception) -> str:
    """The last line of the strategy's own methods that `error` passed through."""
    own = {getattr(getattr(member, "__func__", member), "__code__", None) for member in vars(type(strategy)).values()}
    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code in own]
    if not places:
        return ""
    code, line = places[-1]
    return f" in {code.co_name} ({os.path.basename(code.co_filename)}, line {line})"
