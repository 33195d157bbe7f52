"""The benchmark's L workloads and R2: many samples of thousands of tokens, each timed once against its floor."""

import gc
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from decodelab import Engine, Sampling
from decodelab.experiments.bench.end_to_end import Generated, OutputCheck, check_samples, describe_failure, engine_call
from decodelab.experiments.measuring.report import Cells, number_cell, outputs_cell
from decodelab.experiments.measuring.workloads import (
    HYBRID,
    PROMPT_LENGTH,
    TEMPERATURE,
    TOP_P,
    Task,
    cache_bytes,
    floor_seconds,
    random_model,
    random_task,
    uniform,
)
from decodelab.experiments.runs.timing import DeviceLimits, Timing, device_limits, time_calls

_WARM_UP_TOKENS, _RESCORED = 32, 4
_EOS = 0


class LongWorkload(NamedTuple):
    model: str
    prompts: int
    samples: int
    limit: int
    mean_length: int | None = None  # an EOS ends samples at random, after so many tokens on average
    pool_share: float | None = None  # of the tokens that the finished samples and their prompts have
    baseline: str | None = None  # the workload that it is compared with, which therefore runs too
    same_engine: bool = False  # as the baseline's, straight after it


WORKLOADS = {
    "L1": LongWorkload("Q1.5", 16, 16, 4096),
    "L2": LongWorkload("Q1.5", 1, 8, 8192),
    "L3": LongWorkload("Q8", 4, 16, 2048),
    "L4": LongWorkload("Q1.5", 32, 16, 4096, mean_length=400),
    "L5": LongWorkload("Q1.5", 32, 16, 32_768, mean_length=400, baseline="L4", same_engine=True),
    "L6": LongWorkload("Q1.5", 16, 16, 4096, pool_share=0.25, baseline="L1"),
    "R2": LongWorkload(HYBRID, 16, 16, 4096),
}


class Figures(NamedTuple):
    """Of a call in which every request finished."""

    seconds: float
    floor_seconds: float
    prompt_tokens: int
    generated_tokens: int
    recomputed_tokens: int
    preemptions: int
    cache_tokens: int
    peak_cache_tokens: int
    held_gib: float  # by the engine, after the call
    peak_cache_gib: float


class Ratios(NamedTuple):
    over_floor: float
    held_over_peak_cache: float
    recomputed_share: float
    time_over_baseline: float | None
    held_over_baseline: float | None


@dataclass(frozen=True)
class LongRow:
    workload: str
    description: str
    limits: DeviceLimits
    check: OutputCheck
    figures: Figures | None
    baseline: Figures | None

    @property
    def right(self) -> bool:
        return self.check.right

    @property
    def ratios(self) -> Ratios | None:
        if (own := self.figures) is None:
            return None
        return Ratios(
            over_floor=own.seconds / own.floor_seconds,
            held_over_peak_cache=own.held_gib / own.peak_cache_gib,
            recomputed_share=own.recomputed_tokens / (own.prompt_tokens + own.generated_tokens),
            time_over_baseline=own.seconds / self.baseline.seconds if self.baseline else None,
            held_over_baseline=own.held_gib / self.baseline.held_gib if self.baseline else None,
        )

    def as_json(self) -> dict[str, object]:
        spec = WORKLOADS[self.workload]
        names = {"workload": self.workload, "model": spec.model, "description": self.description}
        measured = self.figures._asdict() | self.ratios._asdict() if self.figures and self.ratios else {}
        return {**names, "baseline": spec.baseline, **measured, **self.check._asdict(), **self.limits._asdict()}

    def cells(self) -> Cells:
        spec, stored = WORKLOADS[self.workload], self.as_json()

        def cell(key: str, form: str) -> str:
            value = stored.get(key)
            return number_cell(value if isinstance(value, int | float) else None, form)

        return {
            "Long outputs": f"{self.workload}: {self.description}",
            "Model": spec.model,
            "Ours, s": cell("seconds", "{:.2f}"),
            "Floor, s": cell("floor_seconds", "{:.2f}"),
            "Over the floor": cell("over_floor", "{:.2f}x"),
            "GiB held": cell("held_gib", "{:.2f}"),
            "Peak GiB of cache in use": cell("peak_cache_gib", "{:.2f}"),
            "Held, over that": cell("held_over_peak_cache", "{:.2f}x"),
            "Computed twice": cell("recomputed_share", "{:.1%}"),
            "Time, compared": cell("time_over_baseline", f"{{:.2f}}x {spec.baseline}"),
            "Held, compared": cell("held_over_baseline", f"{{:.2f}}x {spec.baseline}"),
            "Outputs": outputs_cell(self.right, self.check.error),
        }


def run(device: torch.device, chosen: Collection[str], shorten: int) -> Iterator[LongRow]:
    """The `chosen` workloads and their baselines, with every length divided by `shorten`."""
    baselines = {WORKLOADS[name].baseline for name in chosen}
    by_model: dict[str, list[str]] = {}
    for name, spec in WORKLOADS.items():
        if name in chosen or name in baselines:
            by_model.setdefault(spec.model, []).append(name)
    for label, names in by_model.items():
        yield from _measure_model(_model_with_even_eos(label, device), names, shorten)


@torch.no_grad()
def _model_with_even_eos(label: str, device: torch.device) -> Any:
    """The EOS's row of the head is zero. With a random one, it would be far likelier after some prompts than others."""
    model = random_model(label, device)
    model.get_output_embeddings().weight[_EOS] = 0
    return model


def _measure_model(model: Any, names: Sequence[str], shorten: int) -> Iterator[LongRow]:
    limits = device_limits(model.device, model.dtype)
    done: dict[str | None, Figures | None] = {}
    for first in (name for name in names if not WORKLOADS[name].same_engine):
        followers = [name for name in names if WORKLOADS[name].same_engine and WORKLOADS[name].baseline == first]
        tasks = {name: _task(WORKLOADS[name], model, shorten) for name in (first, *followers)}
        outcomes = _time_on_one_engine(list(tasks.values()), WORKLOADS[first].pool_share)
        # The engine is closed by now, which leaves its memory to the rescoring.
        for (name, task), outcome in zip(tasks.items(), outcomes, strict=True):
            if isinstance(outcome, str):
                check, done[name] = OutputCheck(outcome, error_over_tolerance=None, right=False), None
            else:
                check = check_samples(task, outcome.timing.result.results, _RESCORED)
                done[name] = None if check.error else _figures(task, outcome, limits)
            baseline = done.get(WORKLOADS[name].baseline)
            yield LongRow(name, task.workload.description, limits, check, done[name], baseline)


def _task(spec: LongWorkload, model: Any, shorten: int) -> Task:
    sampling = Sampling(spec.samples, temperature=TEMPERATURE, top_p=1.0 if spec.mean_length else TOP_P)
    name = f"{spec.samples} samples"
    if spec.mean_length:
        name += f" of about {spec.mean_length / shorten:.0f} tokens"
    if spec.pool_share:
        name += f" in {spec.pool_share:.0%} of their cache"
    task = random_task(uniform(name, sampling, spec.prompts, PROMPT_LENGTH // shorten, spec.limit // shorten), model)
    if spec.mean_length is None:
        return task
    bias = _eos_bias(model, task.prompts, spec.mean_length / shorten)
    options = {"eos_token_id": _EOS, "sequence_bias": {(_EOS,): bias}}
    return replace(task, workload=replace(task.workload, options=options))


@torch.no_grad()
def _eos_bias(model: Any, prompts: Sequence[list[int]], mean_length: float) -> float:
    """The logit that gives the EOS a chance of one in `mean_length` at each step.

    One number serves every step, because the rest of a large random vocabulary has nearly the same total weight
    after any text.
    """
    logits = model(torch.tensor(prompts, device=model.device), use_cache=False, logits_to_keep=1).logits[:, 0].float()
    logits[:, _EOS] = -math.inf
    log_weight_of_rest = (logits / TEMPERATURE).logsumexp(-1).mean().item()
    return TEMPERATURE * (log_weight_of_rest - math.log(mean_length - 1))


class _Timed(NamedTuple):
    timing: Timing[Generated]
    held_bytes: int


def _time_on_one_engine(tasks: Sequence[Task], pool_share: float | None) -> list[_Timed | str]:
    """Each task once, or why it could not run, after a short form of the first."""
    first, model = tasks[0], tasks[0].model
    requests = first.workload.requests
    needed = sum(request.prompt_length + request.rows * request.new_tokens for request in requests)
    short = [request._replace(new_tokens=min(request.new_tokens, _WARM_UP_TOKENS)) for request in requests]
    on_gpu = model.device.type == "cuda"
    before = _reserved_bytes(model.device) if on_gpu else 0
    outcomes: list[_Timed | str] = []
    with Engine(model, cache_tokens=int(pool_share * needed) if pool_share else None) as engine:
        engine_call(engine, replace(first, workload=replace(first.workload, requests=short)))()
        for task in tasks:
            try:
                (timing,) = time_calls(model.device, [engine_call(engine, task)], repeats=1, warm_up=False)
            except torch.OutOfMemoryError as error:
                outcomes.append(describe_failure(error))
                continue
            # A CPU has no allocator to ask, so there only the pool counts.
            stats = timing.result.stats
            pool_bytes = cache_bytes(model, stats.cache_tokens, stats.peak_states)
            outcomes.append(_Timed(timing, _reserved_bytes(model.device) - before if on_gpu else pool_bytes))
    return outcomes


def _reserved_bytes(device: torch.device) -> int:
    """What torch cannot give back to the GPU: live tensors, and the graphs' scratch memory."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def _figures(task: Task, timed: _Timed, limits: DeviceLimits) -> Figures:
    results, stats = timed.timing.result
    lengths = [[len(output.token_ids) for output in result.outputs] for result in results]
    peak_bytes = cache_bytes(task.model, stats.peak_cache_tokens, stats.peak_states)
    return Figures(
        seconds=timed.timing.seconds,
        floor_seconds=floor_seconds(task.workload, task.model, limits, lengths),
        prompt_tokens=sum(map(len, task.prompts)),
        generated_tokens=sum(map(sum, lengths)),
        recomputed_tokens=stats.recomputed_tokens,
        preemptions=stats.preemptions,
        cache_tokens=stats.cache_tokens,
        peak_cache_tokens=stats.peak_cache_tokens,
        held_gib=timed.held_bytes / 2**30,
        peak_cache_gib=peak_bytes / 2**30,
    )
