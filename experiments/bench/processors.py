"""The logit processors alone, beside HF's and beside one read of the logits."""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from decodelab import Warp
from decodelab.engine.base.staging import power_of_two
from decodelab.experiments.bench.workloads import VOCAB, bad_words
from decodelab.kernels import backend
from decodelab.kernels.gumbel_sample import RandomKey
from decodelab.kernels.history import History, pack_words

_ROWS, _PROMPT, _GENERATED = 256, 512, 128
_PENALTY, _NGRAM = 1.2, 3
_REPEATS = 30

Stage = Callable[[Tensor], object]


def measure(device: torch.device) -> list[dict[str, Any]]:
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

    ban: tuple[Stage, Any] = (
        lambda x: kernels.bias_words(x, history, lists, power_of_two(groups)),
        hf.NoBadWordsLogitsProcessor(words),
    )
    sparse: list[tuple[Stage, Any]] = [
        (lambda x: kernels.penalise(x, history, penalties, True), hf.RepetitionPenaltyLogitsProcessor(_PENALTY)),
        (lambda x: kernels.ban_ngrams(x, history, sizes), hf.NoRepeatNGramLogitsProcessor(_NGRAM)),
        ban,
    ]
    warpers = [hf.TemperatureLogitsWarper(0.7), hf.TopKLogitsWarper(50), hf.TopPLogitsWarper(0.9)]
    chains = {
        "128 bad words": ([ban], None, []),
        "top-p 0.9, draw": ([], Warp(top_p=0.9), warpers[2:]),
        "repetition, 3-gram, bad words, temperature, top-k 50, top-p 0.9, draw": (sparse, Warp(0.7, 50, 0.9), warpers),
    }
    read = min(_milliseconds(logits, lambda x: x.sum()), _milliseconds(logits, lambda x: x.amax(1)))

    def compare(name: str, stages: list[tuple[Stage, Any]], warp: Warp | None, hf_warpers: list[Any]) -> dict[str, Any]:
        hf_chain = hf.LogitsProcessorList([theirs for _, theirs in stages] + hf_warpers)

        def ours(x: Tensor) -> Tensor:
            for stage, _ in stages:
                stage(x)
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
        timings = {"ms": _milliseconds(logits, ours), "hf_ms": _milliseconds(logits, theirs), "read_ms": read}
        return {"chain": name, **timings, "right": right}

    return [compare(name, *chain) for name, chain in chains.items()]


def _milliseconds(logits: Tensor, work: Stage) -> float:
    """The median time of a call in a run of calls, each on logits of its own, so that none is still in the cache."""
    work(logits.clone())
    times = []
    for _ in range(5):
        copies = logits.expand(_REPEATS, -1, -1).clone()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for copy in copies:
            work(copy)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / _REPEATS)
    return statistics.median(times)


def cells(row: Mapping[str, Any]) -> dict[str, str]:
    return {
        f"On {_ROWS} x {VOCAB:,} float32 logits": row["chain"],
        "Ours, ms": f"{row['ms']:.3f}",
        "HF, ms": f"{row['hf_ms']:.2f}",
        "Speed-up": f"{row['hf_ms'] / row['ms']:.1f}x",
        "One read, ms": f"{row['read_ms']:.3f}",
        "Reads": f"{row['ms'] / row['read_ms']:.1f}",
        "Outputs": "right" if row["right"] else "WRONG",
    }
