"""HF's side of every comparison: its `generate` with nothing hidden, and its forward pass."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from decodelab import BeamHF, Greedy, Strategy
from decodelab.engine.request import Options

TOLERANCE = 1e-4  # in float32, times max(1, |score|)
_LIKELY = 8  # tokens at each position on which HF's half-precision error is measured

Path = tuple[int, ...]


def counterpart(strategy: Strategy, options: Options) -> Greedy | BeamHF:
    """The strategy itself if HF has it; else HF's nearest, a search of the same width that ranks by the total."""
    if isinstance(strategy, Greedy | BeamHF) and type(strategy) in (Greedy, BeamHF):
        return strategy
    if isinstance(strategy, BeamHF):
        return BeamHF(**{field.name: getattr(strategy, field.name) for field in dataclasses.fields(BeamHF)})
    bounds = strategy.bounds(options.max_new_tokens)
    if bounds.rows == 1:
        return Greedy()
    return BeamHF(bounds.rows, length_penalty=0.0, num_return_sequences=min(bounds.rows, bounds.outputs))


class Hypothesis(NamedTuple):
    tokens: Path
    score: float | None  # HF's greedy loop gives none


def hf_generate(
    model: Any, prompts: Sequence[list[int]], strategy: Greedy | BeamHF, options: Options, **more: Any
) -> list[list[Hypothesis]]:
    """One left-padded batch through `model.generate`, with exactly these settings and none of the model's own."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    beam = dataclasses.asdict(strategy) if isinstance(strategy, BeamHF) and strategy.num_beams > 1 else {}
    shipped, model.generation_config = model.generation_config, GenerationConfig()
    try:
        output = model.generate(
            ids,
            attention_mask=mask,
            do_sample=False,
            max_new_tokens=options.max_new_tokens,
            min_new_tokens=options.min_new_tokens if options.eos else None,
            eos_token_id=list(options.eos) or None,
            pad_token_id=options.eos[0] if options.eos else None,
            forced_bos_token_id=options.forced_bos_token_id,
            forced_eos_token_id=options.forced_eos_token_id,
            **beam,
            **more,
        )
    finally:
        model.generation_config = shipped

    rows = (output if isinstance(output, Tensor) else output.sequences)[:, width:].tolist()
    scores = getattr(output, "sequences_scores", None)
    found = [
        Hypothesis(tuple(row[: next((i + 1 for i, t in enumerate(row) if t in options.eos), len(row))]), score)
        for row, score in zip(rows, [None] * len(rows) if scores is None else scores.tolist(), strict=True)
    ]
    each = len(found) // len(prompts)
    return [found[i : i + each] for i in range(0, len(found), each)]


@contextmanager
def eager_attention(model: Any) -> Iterator[None]:
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(before)


class Rescored(NamedTuple):
    logprobs: Tensor  # [tokens], from the model in float32
    token_error: float  # HF's own largest, against that, on these tokens and the likely ones; 0 in float32
    total_error: float  # and on the running total

    def excess(self, claimed: Sequence[float]) -> float:
        """The worst error of `claimed` log-probabilities, as a share of what rounding explains. NaN is infinite."""
        errors = torch.tensor(claimed, dtype=torch.float64) - self.logprobs
        if self.token_error:
            share = errors.abs() / (2 * self.token_error)
        else:
            share = errors.cumsum(0).abs() / (TOLERANCE * self.logprobs.sum().abs().clamp(min=1))
        return max(share.nan_to_num(torch.inf).tolist(), default=0.0)


class Rescorer:
    """Scores given tokens with HF's plain forward pass. For a half-precision model it keeps a float32 copy."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @cached_property
    def _exact(self) -> Any:
        return copy.deepcopy(self._model).float()

    @torch.inference_mode()
    def __call__(self, prompt: list[int], tokens: Sequence[int]) -> Rescored:
        if not tokens:
            return Rescored(torch.zeros(0, dtype=torch.float64), 0.0, 0.0)
        ids = torch.tensor([prompt + list(tokens)], device=self._model.device)
        chosen = ids[0, len(prompt) :, None]

        def logprobs(model: Any) -> Tensor:  # [tokens, vocab]
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=len(tokens)).logits[0]
            return logits.double().log_softmax(-1)

        own = logprobs(self._model)
        if self._model.dtype == torch.float32:
            return Rescored(own.gather(1, chosen)[:, 0].cpu(), 0.0, 0.0)
        exact = logprobs(self._exact)
        errors = (own - exact).gather(1, torch.cat([chosen, exact.topk(min(_LIKELY, exact.shape[1])).indices], 1))
        drift = errors[:, 0].cumsum(0).abs().max().item()
        return Rescored(exact.gather(1, chosen)[:, 0].cpu(), errors.abs().max().item(), drift)
