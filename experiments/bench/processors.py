"""The logit processors alone, beside HF's and beside one read of the logits."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from decodelab import Warp
from decodelab.experiments.measuring.report import Cells, outputs_cell
from decodelab.experiments.measuring.workloads import VOCAB, bad_words
from decodelab.experiments.runs.timing import time_calls, timed_by_events
from decodelab.kernels import backend
from decodelab.kernels.gumbel_sample import RandomKey
from decodelab.kernels.history import History, pack_words
from decodelab.kernels.sizes import power_of_two

_ROWS, _PROMPT, _GENERATED = 256, 512, 128
_PENALTY, _NGRAM = 1.2, 3
_CALLS, _REPEATS = 30, 5  # calls that are timed together, and such timings


class Stage(NamedTuple):
    ours: Callable[[Tensor], object]  # changes the logits in place
    theirs: hf.LogitsProcessor


class Chain(NamedTuple):
    name: str
    stages: Sequence[Stage] = ()
    warp: Warp | None = None  # with one, the chain ends in a draw
    hf_warpers: Sequence[hf.LogitsProcessor] = ()


@dataclass(frozen=True)
class ChainRow:
    chain: str
    ms: float
    hf_ms: float
    read_ms: float
    right: bool

    def as_json(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    def cells(self) -> Cells:
        return {
            f"On {_ROWS} x {VOCAB:,} float32 logits": self.chain,
            "Ours, ms": f"{self.ms:.3f}",
            "HF, ms": f"{self.hf_ms:.2f}",
            "Speed-up": f"{self.hf_ms / self.ms:.1f}x",
            "One read, ms": f"{self.read_ms:.3f}",
            "Reads": f"{self.ms / self.read_ms:.1f}",
            "Outputs": outputs_cell(self.right),
        }


def run(device: torch.device) -> list[ChainRow]:
    """A row for each chain. Each side is called as plain Python, with no graph, on its own fresh logits."""
    torch.manual_seed(0)
    kernels, words = backend.choose(device), bad_words()
    logits = torch.randn(_ROWS, VOCAB, device=device) * 3
    ids = torch.randint(VOCAB, (_ROWS, _PROMPT + _GENERATED), device=device)
    ids[:, -2:] = ids[:, :2]  # so that an n-gram is banned

    piece, groups = pack_words([(word, -math.inf) for word in words])
    token_buffer = torch.from_numpy(np.concatenate([piece, ids[:, :_PROMPT].int().cpu().numpy().ravel()])).to(device)
    row = torch.arange(_ROWS, device=device)
    prompts = torch.stack([len(piece) + row * _PROMPT, torch.full_like(row, _PROMPT)], 1)
    history = History(token_buffer, prompts, row, ids[:, _PROMPT:], torch.full_like(row, _GENERATED))
    lists, sizes = row.new_tensor([[0, groups, 0, 2**40, 0]] * _ROWS), torch.full_like(row, _NGRAM)
    penalties = row.new_tensor([[_PENALTY, 0, 0]] * _ROWS, dtype=torch.float64)
    stream = RandomKey(row, history.length, torch.zeros_like(row), 0)

    penalty = Stage(
        lambda x: kernels.penalise(x, history, penalties, True), hf.RepetitionPenaltyLogitsProcessor(_PENALTY)
    )
    ngrams = Stage(lambda x: kernels.ban_ngrams(x, history, sizes), hf.NoRepeatNGramLogitsProcessor(_NGRAM))
    ban = Stage(
        lambda x: kernels.bias_words(x, history, lists, power_of_two(groups)), hf.NoBadWordsLogitsProcessor(words)
    )
    top_p = hf.TopPLogitsWarper(0.9)
    chains = [
        Chain("128 bad words", stages=[ban]),
        Chain("top-p 0.9, draw", warp=Warp(top_p=0.9), hf_warpers=[top_p]),
        Chain(
            "repetition, 3-gram, bad words, temperature, top-k 50, top-p 0.9, draw",
            stages=[penalty, ngrams, ban],
            warp=Warp(0.7, 50, 0.9),
            hf_warpers=[hf.TemperatureLogitsWarper(0.7), hf.TopKLogitsWarper(50), top_p],
        ),
    ]
    read_ms = min(_milliseconds(logits, lambda x: x.sum()), _milliseconds(logits, lambda x: x.amax(1)))

    def compare(chain: Chain) -> ChainRow:
        warp = chain.warp
        hf_chain = hf.LogitsProcessorList([*(stage.theirs for stage in chain.stages), *chain.hf_warpers])

        def ours(x: Tensor) -> Tensor:
            for stage in chain.stages:
                stage.ours(x)
            return x if warp is None else kernels.draw(x, row, kernels.find_cut(x, row, warp), warp.divisor, stream)

        def theirs(x: Tensor) -> Tensor:
            return hf_chain(ids, x) if warp is None else torch.multinomial(hf_chain(ids, x).softmax(-1), 1)

        expected, scores = hf_chain(ids, logits.clone()), logits.clone()
        found = ours(scores)
        if warp is None:
            right = torch.equal(found, expected)
        else:  # the sets kept differ in no more mass than float32 sums explain, and each draw is from ours
            kept = kernels.find_cut(scores, row, warp).keeps(scores)
            disputed = ((scores / warp.divisor).softmax(1) * (kept != expected.isfinite())).sum(1)
            right = bool(disputed.max() < 1e-4 and kept[row, found].all())
        return ChainRow(chain.name, _milliseconds(logits, ours), _milliseconds(logits, theirs), read_ms, right)

    return [compare(chain) for chain in chains]


def _milliseconds(logits: Tensor, call: Callable[[Tensor], object]) -> float:
    """The median time of a call in a run of calls, each on logits of its own, so that none is still in the cache."""
    copies = logits.new_empty(_CALLS, *logits.shape)

    def calls() -> None:
        for copy in copies:
            call(copy)

    (timing,) = time_calls(
        logits.device, [calls], _REPEATS, before_round=lambda: copies.copy_(logits), stopwatch=timed_by_events
    )
    return 1e3 * timing.seconds / _CALLS
