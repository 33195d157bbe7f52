"""HF's side of every comparison: its `generate` with nothing hidden, and its forward pass."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitNormalization, StopStringCriteria

from decodelab import BeamHF, Greedy, Result, Sampling, Speculative, Strategy
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.fusion.quantised import is_quantised_linear
from decodelab.engine.inputs.options import Options
from decodelab.experiments.hf.float32 import in_float32
from decodelab.hf import settings as hf_settings

TOLERANCE = 1e-4  # in float32, times max(1, |score|)
# HF's half-precision error is measured on so many likely tokens at each position, and on so many of the prompt's
# tokens too: a short output alone shows too little of it.
_LIKELY, _EARLIER = 32, 32
# The options that change the scores of allowed tokens, so that a search's total is no log-probability.
RESCALING = ("sequence_bias", "repetition_penalty", "frequency_penalty", "presence_penalty", "logits_processor")

Path = tuple[int, ...]
HFStrategy = Greedy | BeamHF | Sampling
Rules = Callable[[Sequence[int], Tensor], Tensor]
"""From the tokens generated so far and the next logits [vocab], to the scores that HF would choose by."""


def tolerance(score: float) -> float:
    """What rounding explains in float32."""
    return TOLERANCE * max(1.0, abs(score))


def counterpart(strategy: Strategy, options: Options) -> HFStrategy:
    """The strategy itself if HF has it; else HF's nearest, a search of the same width that ranks by the total."""
    if isinstance(strategy, Speculative):
        return strategy.base
    for kind in (Greedy, BeamHF, Sampling):
        if isinstance(strategy, kind):
            settings = {field.name: getattr(strategy, field.name) for field in dataclasses.fields(kind)}
            return strategy if type(strategy) is kind else kind(**settings)
    bounds = strategy.bounds(options.max_new_tokens)
    if bounds.rows == 1:
        return Greedy()
    return BeamHF(bounds.rows, length_penalty=0.0, num_return_sequences=min(bounds.rows, bounds.outputs))


def sampler(strategy: HFStrategy) -> Sampling | None:
    return strategy if isinstance(strategy, Sampling) else getattr(strategy, "sampling", None)


def renormalizes(strategy: HFStrategy, options: Options) -> bool:
    """Whether the only processor is the one that HF's `renormalize_logits` adds. HF puts it after a sampler's rules."""
    return list(map(type, options.logits_processor)) == [LogitNormalization] and not sampler(strategy)


def beyond_hf(strategy: HFStrategy, options: Options) -> list[str]:
    """The settings in use that HF cannot be given."""
    own = ["frequency_penalty", "presence_penalty", "bad_words_scope", "stop_token_ids"]
    if not renormalizes(strategy, options):
        own.append("logits_processor")
    own += ["prefix_allowed_tokens_fn", "stopping_criteria"]
    names = [name for name in own if getattr(options, name) != getattr(Options, name)]
    if (sampling := sampler(strategy)) and (sampling.truncation or not sampling.temperature):
        names.append("truncation" if sampling.truncation else "temperature=0")
    return names


def hf_arguments(strategy: HFStrategy, options: Options) -> dict[str, Any]:
    """Every setting, under HF's name."""
    arguments: dict[str, Any] = {
        "max_new_tokens": options.max_new_tokens,
        "min_new_tokens": options.min_new_tokens if options.eos else None,
        "eos_token_id": list(options.eos) or None,
        "pad_token_id": options.eos[0] if options.eos else None,
        "forced_bos_token_id": options.forced_bos_token_id,
        "forced_eos_token_id": options.forced_eos_token_id,
        "sequence_bias": dict(options.sequence_bias) or None,
        "repetition_penalty": options.repetition_penalty,
        "no_repeat_ngram_size": options.no_repeat_ngram_size,
        "bad_words_ids": [list(word) for word in options.bad_words_ids] or None,
        "suppress_tokens": list(options.suppress_tokens) or None,
        "begin_suppress_tokens": list(options.begin_suppress_tokens) or None,
        "renormalize_logits": renormalizes(strategy, options),
        "do_sample": False,
    }
    if sampling := sampler(strategy):
        warpers = {name: getattr(sampling, name) for name in hf_settings.WARPERS}
        arguments |= warpers | {"do_sample": True, "num_return_sequences": sampling.n, "min_p": sampling.min_p or None}
        arguments |= {"temperature": float(sampling.temperature), "top_k": sampling.top_k or 0}
    if isinstance(strategy, BeamHF) and strategy.num_beams > 1:
        arguments |= {name: getattr(strategy, name) for name in hf_settings.BEAM}
    return arguments


def _start_token(model: Any, given: int | None) -> int | None:
    """Of an encoder-decoder's decoder; None for other models."""
    return Resolver(model, None)({"decoder_start_token_id": given}).decoder_start_token_id


def _inner(model: Any) -> Any:
    """A PeftModel's adapters are inside the model that it wraps, and that one's generation config counts."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class Hypothesis(NamedTuple):
    tokens: Path
    score: float | None  # HF's greedy and sampling loop gives none


class HF:
    """`model.generate` with exactly these settings, and none of the model's own."""

    def __init__(self, model: Any, strategy: HFStrategy, options: Options, tokenizer: Any = None) -> None:
        self._model, self._options, self._arguments = _inner(model), options, hf_arguments(strategy, options)
        self._stop = StopStringCriteria(tokenizer, list(options.stop_strings)) if options.stop_strings else None
        if self._stop:
            self._arguments["stopping_criteria"] = [self._stop]
        self._start = self._arguments["decoder_start_token_id"] = _start_token(model, options.decoder_start_token_id)

    def context(self, prompt: list[int]) -> list[int]:
        """What the output follows. An encoder-decoder's prompt is its source; its decoder has just the start token."""
        return prompt if self._start is None else [self._start]

    def ends(self, prompt: list[int], path: Path) -> bool:
        if path[-1] in self._options.eos or len(path) == self._options.max_new_tokens:
            return True
        if self._stop is None:
            return False
        return bool(self._stop(torch.tensor([[*self.context(prompt), *path]]), None))

    def rules(self, prompt: list[int], **more: Any) -> Rules:
        """The processors and warpers that `generate` builds for this prompt, as one function."""
        more |= {"num_beams": 1, "num_return_sequences": 1, "length_penalty": None, "early_stopping": None}
        processors = self._call([prompt], custom_generate=lambda *_, logits_processor, **__: logits_processor, **more)
        context = self.context(prompt)

        def scores(path: Sequence[int], logits: Tensor) -> Tensor:
            input_ids = logits.new_tensor([[*context, *path]], dtype=torch.long)
            return processors(input_ids, logits[None])[0]

        return scores

    def generate(self, prompts: Sequence[list[int]], **more: Any) -> list[list[Hypothesis]]:
        """One batch: prompts are padded on the left, and an encoder-decoder's sources on the right."""
        output = self._call(prompts, **more)
        width = max(len(self.context(prompt)) for prompt in prompts)
        rows = (output if isinstance(output, Tensor) else output.sequences)[:, width:].tolist()
        beam_scores = getattr(output, "sequences_scores", None)
        scores = [None] * len(rows) if beam_scores is None else beam_scores.tolist()
        per_prompt = len(rows) // len(prompts)
        found: list[list[Hypothesis]] = [[] for _ in prompts]
        for number, (row, score) in enumerate(zip(rows, scores, strict=True)):
            index = number // per_prompt
            found[index].append(Hypothesis(self._unpadded(prompts[index], tuple(row)), score))
        return found

    def _call(self, prompts: Sequence[list[int]], **more: Any) -> Any:
        model, rows = self._model, [torch.tensor(prompt) for prompt in prompts]
        side = "right" if model.config.is_encoder_decoder else "left"

        def padded(tensors: list[Tensor]) -> Tensor:
            return pad_sequence(tensors, batch_first=True, padding_side=side).to(model.device)

        ids, mask = padded(rows), padded([torch.ones_like(row) for row in rows])
        shipped, model.generation_config = model.generation_config, GenerationConfig()
        try:
            return model.generate(ids, attention_mask=mask, **self._arguments | more)
        finally:
            model.generation_config = shipped

    def _unpadded(self, prompt: list[int], row: Path) -> Path:
        ends = (size for size in range(1, len(row)) if self.ends(prompt, row[:size]))
        return row[: next(ends, None)] if self._stop or set(row) & set(self._options.eos) else row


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
        return max(self.errors(claimed), default=0.0) / self.allowed

    def errors(self, claimed: Sequence[float]) -> list[float]:
        """At each step: in half precision that token's error, and in float32 the running total's."""
        errors = torch.tensor(claimed, dtype=torch.float64) - self.logprobs
        return (errors if self.token_error else errors.cumsum(0)).abs().nan_to_num(torch.inf, torch.inf).tolist()

    @property
    def allowed(self) -> float:
        return 2 * self.token_error or tolerance(self.logprobs.sum().item())


class Rescorer:
    """Scores given tokens with HF's plain forward pass. For a half-precision model it keeps a float32 copy.

    A quantised layer may round its inputs even in float32, so such a model has that copy too.
    """

    def __init__(self, model: Any, start_token: int | None = None) -> None:
        self._model, self._start = _inner(model), _start_token(model, start_token)
        self._may_round = self._model.dtype != torch.float32 or any(map(is_quantised_linear, self._model.modules()))

    @cached_property
    def _exact(self) -> Any:
        return in_float32(self._model)

    def __call__(self, prompt: list[int], tokens: Sequence[int]) -> Rescored:
        return self.with_logits(prompt, tokens)[0]

    @torch.inference_mode()
    def with_logits(self, prompt: list[int], tokens: Sequence[int]) -> tuple[Rescored, Tensor]:
        """Also the logits [tokens, vocab] of the model as it is, cast to float32 as `generate` does."""
        if not tokens:
            return Rescored(torch.zeros(0, dtype=torch.float64), 0.0, 0.0), torch.zeros(0, 0)
        count, earlier = len(tokens), min(_EARLIER, len(prompt) - 1) if self._may_round else 0
        chosen = torch.tensor(tokens, device=self._model.device)[:, None]
        logits = _logits(self._model, self._start, prompt, list(tokens), earlier)
        own = _logprobs(logits)
        if self._may_round:
            exact = _logprobs(_logits(self._exact, self._start, prompt, list(tokens), earlier))
            rescored = _with_errors(own, exact, chosen)
            is_exact = self._model.dtype == torch.float32 and rescored.token_error <= tolerance(0)
            if not is_exact:
                return rescored, logits[-count:]
        return Rescored(_of_chosen(own, chosen).cpu(), 0.0, 0.0), logits[-count:]


class ConceptRescorer(Rescorer):
    """For outputs each of whose tokens was fed as the mean embedding of its alternatives, as in Soft Thinking."""

    def __init__(self, model: Any, results: Sequence[Result]) -> None:
        """The outputs of `results` have those alternatives in their details.

        In half precision, rounding makes the samples of one prompt think differently.
        """
        super().__init__(model)
        self._details = {
            (*result.prompt_ids, *output.token_ids): output.details for result in results for output in result.outputs
        }

    @torch.inference_mode()
    def __call__(self, prompt: list[int], tokens: Sequence[int]) -> Rescored:
        def feed(module: Any, _: tuple, embeddings: Tensor) -> None:
            details = self._details.get((*prompt, *tokens)) or []
            for embedding, detail in zip(embeddings[0, len(prompt) :], details, strict=False):
                ids, logprobs = (torch.tensor(part, device=embedding.device) for part in zip(*detail.top, strict=True))
                embedding.copy_(logprobs.softmax(0) @ module.forward(ids).float())

        with ExitStack() as hooks:
            for model in [self._model, self._exact] if self._may_round else [self._model]:
                hooks.enter_context(model.get_input_embeddings().register_forward_hook(feed))
            return super().__call__(prompt, tokens)


def _with_errors(own: Tensor, exact: Tensor, chosen: Tensor) -> Rescored:
    """From the log-probabilities [earlier + tokens, vocab] of the model as it is, and of its copy in float32."""
    errors = own - exact
    on_likely = errors.gather(1, exact.topk(min(_LIKELY, exact.shape[1])).indices)
    on_chosen = _of_chosen(errors, chosen)
    return Rescored(
        logprobs=_of_chosen(exact, chosen).cpu(),
        token_error=max(on_likely.abs().max().item(), on_chosen.abs().max().item()),
        total_error=on_chosen.cumsum(0).abs().max().item(),
    )


def _of_chosen(values: Tensor, chosen: Tensor) -> Tensor:
    """[tokens]: `values` [earlier + tokens, vocab] at the `chosen` [tokens, 1]."""
    return values[-len(chosen) :].gather(1, chosen)[:, 0]


def _logprobs(logits: Tensor) -> Tensor:
    """Normalised in float32, as by `generate`, whose own scores may lie beyond the tolerance from float64's."""
    return logits.log_softmax(-1).double()


def _logits(model: Any, start: int | None, prompt: list[int], tokens: list[int], earlier: int) -> Tensor:
    """[earlier + tokens, vocab]: what `tokens` were chosen from, after `earlier` positions along the prompt."""

    def row(ids: list[int]) -> Tensor:
        return torch.tensor([ids], device=model.device)

    if start is not None:
        # No position precedes the output, so the earlier ones come from decoding a copy of the source.
        encoded = model.get_encoder()(row(prompt))
        targets = [target for target in (prompt[:earlier], tokens) if target]
        passes = [
            model(encoder_outputs=encoded, decoder_input_ids=row([start, *t[:-1]]), use_cache=False) for t in targets
        ]
        logits = torch.cat([one.logits[0] for one in passes])
    else:
        logits = model(row(prompt + tokens[:-1]), use_cache=False, logits_to_keep=earlier + len(tokens)).logits[0]
    return logits.float()
