"""The benchmark's P workloads: the time of an option or of another kind of call, over a baseline's."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy

from decodelab import Engine, Greedy, Sampling
from decodelab.experiments.bench import peers
from decodelab.experiments.bench.end_to_end import Generated, OutputCheck, check_samples, on_empty_cache, set_up_engine
from decodelab.experiments.bench.report import Cells, number_cell, outputs_cell
from decodelab.experiments.bench.workloads import (
    PROMPT_LENGTH,
    TEMPERATURE,
    TOP_P,
    Task,
    random_model,
    random_stream,
    random_task,
    uniform,
)
from decodelab.experiments.runs.timing import SetUp, Timing, time_calls

_MODEL, _RESCORED = "Q1.5", 8
_SAMPLING = Sampling(4, temperature=TEMPERATURE, top_p=TOP_P)


class Comparison(NamedTuple):
    task: Task
    ours: SetUp[Generated]
    baseline_name: str
    baseline: SetUp[Any]
    baseline_is_hf: bool = False


@dataclass(frozen=True)
class OverheadRow:
    workload: str
    description: str
    ours: Timing
    baseline_name: str
    baseline: Timing | None  # None if it is HF's, and HF is left out
    check: OutputCheck

    @property
    def right(self) -> bool:
        return self.check.right

    @property
    def over_baseline(self) -> float | None:
        return self.ours.seconds / self.baseline.seconds if self.baseline else None

    def as_json(self) -> dict[str, object]:
        return {
            "workload": self.workload,
            "model": _MODEL,
            "description": self.description,
            "ours": self.ours.as_json(),
            "baseline": {"name": self.baseline_name, **self.baseline.as_json()} if self.baseline else None,
            "over_baseline": self.over_baseline,
            **self.check._asdict(),
        }

    def cells(self) -> Cells:
        return {
            f"Options on {_MODEL}": f"{self.workload}: {self.description}",
            "Ours, s": f"{self.ours.seconds:.3f}",
            "Baseline": self.baseline_name if self.baseline else "-",
            "Baseline, s": number_cell(self.baseline.seconds if self.baseline else None, "{:.3f}"),
            "Over the baseline": number_cell(self.over_baseline, "{:.2f}x"),
            "Outputs": outputs_cell(self.right, self.check.error),
        }


def _plain_task(model: Any, shorten: int) -> Task:
    return random_task(uniform("4 samples", _SAMPLING, 64, PROMPT_LENGTH // shorten, 128 // shorten), model)


def _plain(model: Any, shorten: int) -> Comparison:
    task = _plain_task(model, shorten)
    return Comparison(task, partial(set_up_engine, task), "HF's generate", partial(peers.hf, task), baseline_is_hf=True)


def _own_temperatures(model: Any, shorten: int) -> Comparison:
    plain = _plain_task(model, shorten)
    temperatures = torch.linspace(TEMPERATURE - 0.1, TEMPERATURE + 0.1, len(plain.prompts)).tolist()
    requests = [
        request._replace(strategy=replace(_SAMPLING, temperature=temperature))
        for request, temperature in zip(plain.workload.requests, temperatures, strict=True)
    ]
    description = f"{plain.workload.description}, a temperature for each prompt"
    task = replace(plain, workload=replace(plain.workload, description=description, requests=requests))
    return Comparison(task, partial(set_up_engine, task), "P0", partial(set_up_engine, plain))


def _scoring(model: Any, shorten: int) -> Comparison:
    count, length, given = 32, PROMPT_LENGTH // shorten, 512 // shorten
    workload = uniform("engine.score", Greedy(), count, length, given)  # one output of that length for each prompt
    task = random_task(workload, model)
    continuations = torch.tensor(random_stream(model)[-count * given :]).view(count, given).tolist()

    @contextmanager
    def ours() -> Iterator[Callable[[], Generated]]:
        with Engine(model) as engine:
            yield on_empty_cache(engine, partial(engine.score, task.prompts, continuations))

    @contextmanager
    def hf() -> Iterator[Callable[[], list[list[float]]]]:
        yield partial(hf_logprobs, model, list(task.prompts), continuations)

    return Comparison(task, ours, "HF's forward pass", hf, baseline_is_hf=True)


@torch.inference_mode()
def hf_logprobs(model: Any, prompts: list[list[int]], continuations: list[list[int]]) -> list[list[float]]:
    """Of each continuation's tokens, from one batched pass that computes only the logits that are needed."""
    given = torch.tensor(continuations, device=model.device)
    ids = torch.cat([torch.tensor(prompts, device=model.device), given[:, :-1]], dim=1)
    logits = model(ids, use_cache=False, logits_to_keep=given.shape[1]).logits  # [prompts, tokens, vocab]
    losses = cross_entropy(logits.flatten(0, 1).float(), given.flatten(), reduction="none")
    return (-losses).view_as(given).tolist()


WORKLOADS: dict[str, Callable[[Any, int], Comparison]] = {"P0": _plain, "P5": _own_temperatures, "P9": _scoring}


def run(
    device: torch.device, chosen: Collection[str], shorten: int, repeats: int, with_hf: bool
) -> Iterator[OverheadRow]:
    """The `chosen` workloads, with every length divided by `shorten`."""
    model = random_model(_MODEL, device)
    for name in (name for name in WORKLOADS if name in chosen):
        yield _measure(name, WORKLOADS[name](model, shorten), repeats, with_hf)


def _measure(name: str, comparison: Comparison, repeats: int, with_hf: bool) -> OverheadRow:
    task = comparison.task
    sides: list[SetUp[Any]] = [comparison.ours]
    if with_hf or not comparison.baseline_is_hf:
        sides.append(comparison.baseline)
    with ExitStack() as stack:
        ours, *others = time_calls(task.model.device, [stack.enter_context(set_up()) for set_up in sides], repeats)
    check = check_samples(task, ours.result.results, _RESCORED)
    baseline = others[0] if others else None
    return OverheadRow(name, task.workload.description, ours, comparison.baseline_name, baseline, check)
