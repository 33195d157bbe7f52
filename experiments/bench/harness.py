"""The benchmark's H workloads: requests of lm-evaluation-harness, put to our model and to the harness's `HFLM`."""

import importlib.util
import itertools
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from decodelab import Engine, Output
from decodelab.experiments.bench.end_to_end import worst_error
from decodelab.experiments.data.examples import Example
from decodelab.experiments.hf.reference import Rescorer
from decodelab.experiments.measuring.report import Cells, number_cell, outputs_cell
from decodelab.experiments.measuring.workloads import grown, random_model
from decodelab.experiments.runs.timing import Timing, time_calls

_MODEL, _RESCORED = "Q1.5", 8
_DOCUMENTS, _SHOTS, _NEW_TOKENS, _CHOICES = 256, 5, 256, 4
_STOPS = ["Question:", "</s>", "<|im_end|>"]  # GSM8K's


class _Document(NamedTuple):
    question: str
    answer: str


def _context(document: _Document, shots: Sequence[_Document] = ()) -> str:
    shown = "".join(f"Question: {question}\nAnswer: {answer}\n\n" for question, answer in shots)
    return f"{shown}Question: {document.question}\nAnswer:"


def _generation(documents: Sequence[_Document], new: int) -> list[tuple]:
    """As in GSM8K, each document has examples of its own."""
    rng = random.Random(0)
    return [(_context(one, rng.choices(documents, k=_SHOTS)), _greedy(new)) for one in documents]


def _generation_after_the_same(documents: Sequence[_Document], new: int) -> list[tuple]:
    """As in GSM8K's chain-of-thought task, all documents have the same examples."""
    return [(_context(one, documents[:_SHOTS]), _greedy(new)) for one in documents]


def _greedy(new: int) -> dict[str, object]:
    """Random weights write no stop string."""
    return {"until": _STOPS, "max_gen_toks": new, "do_sample": False}


def _long_choices(documents: Sequence[_Document], new: int) -> list[tuple]:
    rng = random.Random(0)
    return [(_context(one), f" {other.answer}") for one in documents for other in rng.choices(documents, k=_CHOICES)]


def _letters(documents: Sequence[_Document], new: int) -> list[tuple]:
    """As in MMLU, all documents have the same examples, and `HFLM` makes one pass for a document's choices."""
    return [(_context(one, documents[:_SHOTS]), f" {letter}") for one in documents for letter in "ABCD"]


class _Workload(NamedTuple):
    description: str
    method: str
    arguments: Callable[[Sequence[_Document], int], list[tuple]]  # of each request


WORKLOADS = {
    "H1": _Workload("5-shot generation with stop strings", "generate_until", _generation),
    "H2": _Workload("log-likelihoods of four answers", "loglikelihood", _long_choices),
    "H3": _Workload("5-shot log-likelihoods of four letters", "loglikelihood", _letters),
    "H4": _Workload("5-shot generation after the same examples", "generate_until", _generation_after_the_same),
}


@dataclass(frozen=True)
class HarnessRow:
    workload: str
    ours: Timing
    hflm_seconds: dict[int, float]  # by batch size
    right: bool

    @property
    def speedup(self) -> float | None:
        return min(self.hflm_seconds.values()) / self.ours.seconds if self.hflm_seconds else None

    def as_json(self) -> dict[str, object]:
        figures = {"ours": self.ours.as_json(), "hflm_seconds": self.hflm_seconds, "speedup": self.speedup}
        return {"workload": self.workload, "model": _MODEL, **figures, "right": self.right}

    def cells(self) -> Cells:
        tried = "; ".join(f"{seconds:.2f} at {size}" for size, seconds in self.hflm_seconds.items())
        return {
            f"The harness on {_MODEL}": f"{self.workload}: {WORKLOADS[self.workload].description}",
            "Ours, s": f"{self.ours.seconds:.3f}",
            "HFLM, s at each batch size": tried or "-",
            "Speed-up": number_cell(self.speedup, "{:.2f}x"),
            "Outputs": outputs_cell(self.right),
        }


class _Recording(Engine):
    """The harness's model returns only texts and totals, and rescoring needs the tokens of its latest call."""

    latest: list[tuple[Any, Output]]

    def generate(self, requests: Any, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        results = super().generate(requests, *arguments, **options)
        self.latest = [(one.prompt, result.outputs[0]) for one, result in zip(requests, results, strict=True)]
        return results

    def score(self, prompts: Any, *arguments: Any, **options: Any) -> Any:
        results = super().score(prompts, *arguments, **options)
        self.latest = [(prompt, result.outputs[0]) for prompt, result in zip(prompts, results, strict=True)]
        return results


def check_installed() -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise ValueError("the H workloads need lm-eval: install it, or choose benchmark.workloads")


def run(
    device: torch.device,
    chosen: Collection[str],
    shorten: int,
    repeats: int,
    with_hf: bool,
    tokenizer: Any,
    examples: Sequence[Example],
) -> Iterator[HarnessRow]:
    """`shorten` divides the numbers of documents and new tokens. An example without a reference is its own answer."""
    from lm_eval.api.instance import Instance

    model = random_model(_MODEL, device)
    tokenizer = grown(tokenizer, model.config.vocab_size)
    documents = [
        _Document(f"{number}. {one.text}", (one.references or [str(one.text)])[0])  # no two are equal
        for number, one in zip(range(_DOCUMENTS // shorten), itertools.cycle(examples))
    ]
    for name, (_, method, arguments) in WORKLOADS.items():
        if name in chosen:
            requests = [Instance(method, {}, one, 0) for one in arguments(documents, _NEW_TOKENS // shorten)]
            ours, right = _time_ours(model, tokenizer, method, requests, repeats)
            theirs = _time_hflm(model, tokenizer, method, requests, len(documents)) if with_hf else {}
            yield HarnessRow(name, ours, theirs, right)


def _time_ours(model: Any, tokenizer: Any, method: str, requests: list[Any], repeats: int) -> tuple[Timing, bool]:
    from decodelab.integrations.lm_eval import DecodelabLM

    with _Recording(model, tokenizer) as engine:
        call = partial(getattr(DecodelabLM(engine), method), requests, disable_tqdm=True)
        empty = partial(engine.clear_cache, keep_memory=True)
        (timing,) = time_calls(model.device, [call], repeats, before_round=empty)
    return timing, worst_error(engine.latest, Rescorer(model), _RESCORED) <= 1


def _time_hflm(model: Any, tokenizer: Any, method: str, requests: list[Any], size: int) -> dict[int, float]:
    """One warm call at each batch size, from `size` down, until halving it gains nothing."""
    from lm_eval.models.huggingface import HFLM

    seconds: dict[int, float] = {}
    while size:
        call = partial(getattr(HFLM(model, tokenizer=tokenizer, batch_size=size), method), requests, disable_tqdm=True)
        with suppress(torch.OutOfMemoryError):  # a smaller batch may fit
            seconds[size] = time_calls(model.device, [call], repeats=1)[0].seconds
        if size in seconds and seconds[size] > min(seconds.values()):
            break
        size //= 2
    return seconds
