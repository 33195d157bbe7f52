"""One workload of the benchmark, from token ids in to token ids out: the engine, a check of its outputs, the peers."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from decodelab import Engine, Output, Request, Result, Stats, Strategy
from decodelab.engine.core.resolve_options import Resolver
from decodelab.experiments.hf.reference import Rescorer
from decodelab.experiments.measuring.peers import PEERS, NotInstalled, Peer, Unable
from decodelab.experiments.measuring.workloads import Task, bytes_read, floor_seconds, hf_cache_tokens
from decodelab.experiments.runs.timing import DeviceLimits, Timing, measure

_RESCORED = 8  # outputs of each workload
_HF_GENERATE = ("hf", "hf_static")  # the peers that the speed-up is against


class Generated(NamedTuple):
    results: list[Result]
    stats: Stats


class OutputCheck(NamedTuple):
    error: str | None  # the first request's that failed
    error_over_tolerance: float | None  # the worst of the rescored outputs'
    right: bool


@dataclass(frozen=True)
class PeerTiming:
    """A peer in one of its settings."""

    setting: str
    timing: Timing
    same: float  # the share of its outputs that equal ours
    bleu: float | None
    tried: Mapping[str, float | str] = field(default_factory=dict)  # each setting's seconds, or why it has none

    def as_json(self) -> dict[str, object]:
        figures = {**self.timing.as_json(), "same": self.same, **_bleu_entry(self.bleu)}
        return {"setting": self.setting, **figures, "tried": self.tried}


@dataclass(frozen=True)
class MissingPeer:
    reason: str

    def as_json(self) -> dict[str, object]:
        return {"missing": self.reason}


@dataclass(frozen=True)
class Measurement:
    task: Task
    strategy: Strategy | None  # the user's, in place of the workload's
    ours: Timing[Generated]
    bleu: float | None
    check: OutputCheck
    peers: Mapping[str, PeerTiming | MissingPeer]

    def as_json(self) -> dict[str, object]:
        generates = [self.peers.get(name) for name in _HF_GENERATE]
        hf = [peer for peer in generates if isinstance(peer, PeerTiming)]
        fastest = min(hf, key=lambda peer: peer.timing.seconds, default=None)
        return {
            "strategy": None if self.strategy is None else repr(self.strategy),
            "ours": self.ours.as_json() | _bleu_entry(self.bleu),
            "peers": {name: peer.as_json() for name, peer in self.peers.items()},
            "hf": {peer.setting: peer.timing.as_json() for peer in hf},
            "hf_setting": fastest.setting if fastest else None,
            "speedup": fastest.timing.seconds / self.ours.seconds if fastest else None,
            "cache_tokens": {
                "ours": self.ours.result.stats.peak_cache_tokens,
                "hf": hf_cache_tokens(self.task.workload),
            },
            **self.check._asdict(),
        }


def workload_row(name: str, label: str, measurement: Measurement, limits: DeviceLimits) -> dict[str, Any]:
    """What the run stores of a workload on the model `label`: the measurement, beside what the device allows."""
    workload, model = measurement.task.workload, measurement.task.model
    floor = bandwidth_share = None
    quantised = getattr(model, "is_quantized", False)  # what its kernels must do is the library's affair
    if not (model.config.is_encoder_decoder or quantised):
        floor = floor_seconds(workload, model, limits)
        # With more rows than one, the matmuls and the prefill count too, and the floor says more.
        if sum(request.rows for request in workload.requests) == 1:
            bandwidth_share = bytes_read(workload, model) / measurement.ours.seconds / limits.bytes_per_second
    return {
        "workload": name,
        "model": label,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantised": quantised,
        "description": workload.description,
        **measurement.as_json(),
        "floor_seconds": floor,
        "bandwidth_share": bandwidth_share,
        **limits._asdict(),
    }


def on_empty_cache(engine: Engine, work: Callable[[], list[Result]]) -> Callable[[], Generated]:
    """`work` as a call that finds no earlier call's tokens in the cache."""

    def call() -> Generated:
        engine.clear_cache(keep_memory=True)
        return Generated(work(), engine.stats)

    return call


def engine_call(engine: Engine, task: Task, strategy: Strategy | None = None) -> Callable[[], Generated]:
    """One call on an empty cache. `strategy` takes the place of the workload's."""
    requests = [
        Request(
            prompt,
            strategy or shape.strategy,
            max_new_tokens=shape.new_tokens,
            min_new_tokens=task.min_new_tokens(shape.new_tokens),
        )
        for shape, prompt in zip(task.workload.requests, task.prompts, strict=True)
    ]
    # The peers get no tokenizer, and so not its EOS.
    options = {"eos_token_id": Resolver(task.model, None)({}).eos_token_id, **task.workload.options}
    return on_empty_cache(engine, partial(engine.generate, requests, seed=0, **options))


@contextmanager
def set_up_engine(task: Task, strategy: Strategy | None = None) -> Iterator[Callable[[], Generated]]:
    tokenizer = task.tokenizer if strategy else None  # the user's may read text
    with Engine(task.model, tokenizer, backend=task.workload.backend) as engine:
        yield engine_call(engine, task, strategy)


def check_outputs(task: Task, results: Sequence[Result], rescore: Rescorer, count: int) -> OutputCheck:
    """Whether every request has its tokens, and `count` outputs the log-probabilities that HF gives those."""
    error = next((result.error for result in results if result.error), None)
    if not (all(result.outputs for result in results) and _long_enough(task, _best_tokens(results))):
        return OutputCheck(error, error_over_tolerance=None, right=False)
    outputs = [
        (prompt, output) for prompt, result in zip(task.prompts, results, strict=True) for output in result.outputs
    ]
    worst = worst_error(outputs, rescore, count)
    return OutputCheck(error, error_over_tolerance=worst, right=worst <= 1)


def worst_error(outputs: Sequence[tuple[list[int], Output]], rescore: Rescorer, count: int) -> float:
    """Over the tolerance, among `count` of these prompts' outputs."""
    sample = random.Random(0).sample(outputs, min(count, len(outputs)))
    return max(rescore(prompt, output.token_ids).excess(output.token_logprobs) for prompt, output in sample)


def check_samples(task: Task, results: Sequence[Result], count: int) -> OutputCheck:
    """As `check_outputs`, and every row must have become an output that ran to its EOS or its limit."""
    for request, result in zip(task.workload.requests, results, strict=True):
        whole = sum(one.finish_reason == "eos" or len(one.token_ids) == request.new_tokens for one in result.outputs)
        if whole != request.rows:
            error = result.error or f"only {whole} of a request's {request.rows} samples finished"
            return OutputCheck(error, error_over_tolerance=None, right=False)
    return check_outputs(task, results, Rescorer(task.model), count)


def measure_workload(
    task: Task, repeats: int, peers: Sequence[str] | None = None, strategy: Strategy | None = None
) -> Measurement:
    """The peers keep the workload's own strategy. With `peers` None, they are all those that can do it."""
    ours = measure(task.model.device, partial(set_up_engine, task, strategy), repeats)
    check = check_outputs(task, ours.result.results, Rescorer(task.model), _RESCORED)
    tokens = _best_tokens(ours.result.results)
    peer_repeats = min(repeats, task.workload.hf_repeats or repeats)
    found: dict[str, PeerTiming | MissingPeer] = {}
    for name in PEERS if peers is None else peers:
        try:
            found[name] = _measure_peer(PEERS[name], task, peer_repeats, tokens)
        except Unable as reason:
            if peers is not None:
                found[name] = MissingPeer(str(reason))
    return Measurement(task, strategy, ours, _bleu(task, tokens), check, found)


def _measure_peer(peer: Peer, task: Task, repeats: int, our_tokens: Sequence[list[int]]) -> PeerTiming | MissingPeer:
    """Its fastest setting, or why it has none. The first setting says whether it does the workload at all."""
    timed: list[PeerTiming] = []
    missing: dict[str, str] = {}
    for index, (setting, set_up) in enumerate(peer.settings.items()):
        try:
            timing = measure(task.model.device, partial(set_up, task), repeats, memory=peer.memory)
        except Unable:
            if not index:
                raise
        except Exception as error:  # whatever a peer raises, our own figures stand
            missing[setting] = describe_failure(error)
        else:
            tokens = timing.result
            if _long_enough(task, tokens):
                same = sum(ours == theirs for ours, theirs in zip(our_tokens, tokens, strict=True))
                timed.append(PeerTiming(setting, timing, same / len(tokens), _bleu(task, tokens)))
            else:
                missing[setting] = "failed: it made too few tokens"
    if not timed:
        return MissingPeer(next(iter(missing.values())))
    fastest = min(timed, key=lambda one: one.timing.seconds)
    return dataclasses.replace(fastest, tried={one.setting: one.timing.seconds for one in timed} | missing)


def describe_failure(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error):
        return "out of memory"
    first = str(error).strip().partition("\n")[0][:200]
    return first if isinstance(error, NotInstalled) else f"failed: {type(error).__name__}: {first}"


def _best_tokens(results: Sequence[Result]) -> list[list[int]]:
    return [result.outputs[0].token_ids if result.outputs else [] for result in results]


def _long_enough(task: Task, outputs: Sequence[list[int]]) -> bool:
    pairs = zip(outputs, task.workload.requests, strict=True)
    return all(len(tokens) >= task.min_new_tokens(request.new_tokens) for tokens, request in pairs)


def _bleu(task: Task, outputs: Sequence[list[int]]) -> float | None:
    if not task.references or not all(task.references):
        return None
    from sacrebleu import corpus_bleu

    # Only a translation has references, and an encoder-decoder's output does not continue its prompt's text.
    texts = task.tokenizer.batch_decode(outputs, skip_special_tokens=True)
    return corpus_bleu(texts, list(itertools.zip_longest(*task.references))).score


def _bleu_entry(bleu: float | None) -> dict[str, float]:
    return {} if bleu is None else {"bleu": bleu}
