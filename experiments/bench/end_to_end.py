"""One workload of the benchmark, from token ids in to token ids out: the engine, a check of its outputs, the peers."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from decodelab import Engine, Request, Result, Stats, Strategy
from decodelab.engine.core.resolve_options import Resolver
from decodelab.experiments.bench.peers import PEERS, NotInstalled, Peer, Unable
from decodelab.experiments.bench.workloads import Task, hf_cache_tokens
from decodelab.experiments.hf.reference import Rescorer
from decodelab.experiments.runs.timing import time_calls

_RESCORED = 8  # outputs of each workload

Called = tuple[list[Result], Stats]


def caller(engine: Engine, task: Task, strategy: Strategy | None = None) -> Callable[[], Called]:
    """One call on an empty cache. `strategy` takes the place of the workload's."""
    requests = [
        Request(prompt, strategy or own, max_new_tokens=new, min_new_tokens=task.least(new))
        for (own, _, new), prompt in zip(task.workload.items, task.prompts, strict=True)
    ]
    # The peers get no tokenizer, and so not its EOS.
    options = {"eos_token_id": Resolver(task.model, None)({}).eos_token_id, **task.workload.options}

    def call() -> Called:
        engine.clear_cache()
        return engine.generate(requests, seed=0, **options), engine.stats

    return call


@contextmanager
def ours(task: Task, strategy: Strategy | None = None) -> Iterator[Callable[[], Called]]:
    with Engine(task.model, task.tokenizer if strategy else None) as engine:  # the user's may read text
        yield caller(engine, task, strategy)


def verdict(task: Task, results: Sequence[Result], rescore: Rescorer, count: int) -> dict[str, Any]:
    """Whether every request has its tokens, and `count` of them the log-probabilities that HF gives those."""
    whole = all(
        result.outputs and len(result.outputs[0].token_ids) >= task.least(item.new_tokens)
        for item, result in zip(task.workload.items, results, strict=True)
    )
    sample = random.Random(0).sample(results, min(count, len(results))) if whole else []
    errors = [rescore(r.prompt_ids, r.outputs[0].token_ids).excess(r.outputs[0].token_logprobs) for r in sample]
    return {
        "error": next((result.error for result in results if result.error), None),
        "error_over_tolerance": max(errors, default=None),
        "right": whole and max(errors) <= 1,
    }


def race(
    task: Task, repeats: int, peers: Sequence[str] | None = None, strategy: Strategy | None = None
) -> dict[str, Any]:
    """The peers keep the workload's own strategy. With `peers` None, they are all those that can do it."""
    timing, (results, stats) = time_calls(task.model.device, partial(ours, task, strategy), repeats, memory=True)
    checked = verdict(task, results, Rescorer(task.model), _RESCORED)
    tokens = [result.outputs[0].token_ids if result.outputs else [] for result in results]
    found = {}
    for name in PEERS if peers is None else peers:
        try:
            found[name] = _time_peer(PEERS[name], task, min(repeats, task.workload.hf_repeats or repeats), tokens)
        except Unable as reason:
            if peers is not None:
                found[name] = {"missing": str(reason)}
    hf = {
        found[name]["setting"]: {field.name: found[name][field.name] for field in dataclasses.fields(timing)}
        for name in ("hf", "hf_static")
        if "seconds" in found.get(name, {})
    }
    best = min(hf, key=lambda setting: hf[setting]["seconds"], default=None)
    return {
        "strategy": None if strategy is None else repr(strategy),
        "ours": dataclasses.asdict(timing) | _quality(task, tokens),
        "peers": found,
        "hf": hf,
        "hf_setting": best,
        "speedup": None if best is None else hf[best]["seconds"] / timing.seconds,
        "cache_tokens": {"ours": stats.peak_cache_tokens, "hf": hf_cache_tokens(task.workload)},
        **checked,
    }


def _time_peer(peer: Peer, task: Task, repeats: int, our_tokens: Sequence[list[int]]) -> dict[str, Any]:
    """Its fastest setting, or why it has none. The first setting says whether it does the workload at all."""
    timed, missing = [], {}
    for index, (setting, set_up) in enumerate(peer.settings.items()):
        try:
            timing, tokens = time_calls(task.model.device, partial(set_up, task), repeats, peer.memory)
        except Unable:
            if not index:
                raise
        except Exception as error:  # whatever a peer raises, our own figures stand
            missing[setting] = describe(error)
        else:
            if any(
                len(row) < task.least(item.new_tokens) for row, item in zip(tokens, task.workload.items, strict=True)
            ):
                missing[setting] = "failed: it made too few tokens"
                continue
            same = sum(mine == theirs for mine, theirs in zip(our_tokens, tokens, strict=True)) / len(tokens)
            timed.append({"setting": setting, **dataclasses.asdict(timing), "same": same, **_quality(task, tokens)})
    if not timed:
        return {"missing": next(iter(missing.values()))}
    tried = {one["setting"]: one["seconds"] for one in timed} | missing
    return min(timed, key=lambda one: one["seconds"]) | {"tried": tried}


def describe(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error):
        return "out of memory"
    first = str(error).strip().partition("\n")[0][:200]
    return first if isinstance(error, NotInstalled) else f"failed: {type(error).__name__}: {first}"


def _quality(task: Task, tokens: Sequence[list[int]]) -> dict[str, float]:
    if not task.references or not all(task.references):
        return {}
    from sacrebleu import corpus_bleu

    texts = task.tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return {"bleu": corpus_bleu(texts, list(itertools.zip_longest(*task.references))).score}
