"""The trial that shows how far a model's own cache can be trusted: with padded rows, in batches, alone or not at all.

A few sequences fork, join and leave in the very passes that would serve the model, and must get the logits that each
gets alone. As in `models/trial.py`, the arithmetic is float32 wherever it can be.
"""

import inspect
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from decodelab.engine.architectures.positions import takes
from decodelab.engine.base.errors import raised
from decodelab.engine.base.modes import running_on
from decodelab.engine.base.widening import Widened
from decodelab.engine.models import support
from decodelab.engine.models.hooks import copy_without_hooks
from decodelab.engine.models.model import Model
from decodelab.engine.models.shallow_copy import caller
from decodelab.engine.models.trial import VerdictCache, ordinary_ids, relative_errors, rounding
from decodelab.engine.runner import hf_cache
from decodelab.engine.runner.cached_passes import Batching, CachedPasses, Extras, Family, Wanted, cache_name, key_of

_PROMPTS = 1, 5, 5, 21  # their lengths
_SOURCE = 6  # tokens
# In each step, the rows as a prompt and a path. The last prompt joins late, and leaves first.
_STEPS = (
    [(0, ()), (1, ()), (2, ())],
    [(0, (0,)), (1, (0,)), (1, (1,)), (2, (1,)), (3, ())],
    [(3, (0,)), (2, (1, 0)), (1, (1, 2)), (1, (0, 2)), (0, (0, 1))],
    [(0, (0, 1, 2)), (1, (0, 2, 3)), (1, (1, 2, 3)), (2, (1, 0, 3))],
)
_CHECKED = (*_STEPS[-1], _STEPS[-2][0])  # the second and the third differ in one token
_LONGEST = max(_PROMPTS) + 1
_ATTEMPTS = 2  # rounding may send a token to another expert, but a fault shows on any tokens
_LEAST_TOLERANCE = 5e-4  # as a share of the spread of a token's logits
_MARGIN = 4  # times what rounding explains
_PLAIN = Extras(lambda lines: nullcontext(), lambda rows: None)


class Verdict(NamedTuple):
    batching: Batching | None  # None if the cache may not be used
    cause: str | None = None  # why it is not better
    stepwise: bool = False  # as in `CachedPasses`
    row_bytes: int = 0  # in the cache, for a row of any length
    token_bytes: int = 0  # and for each of its tokens


_verdicts = VerdictCache[Verdict]()


def verdict_on(model: Model) -> Verdict:
    """The model's hooks take no part."""
    if (key := model.architecture()) in _verdicts:
        return _verdicts[key]
    config = model.plain.config
    if cause := support.capacity_fault(config):
        return Verdict(None, cause)
    if support.context(config, paged=True).tokens < _LONGEST:
        return Verdict(None, "its context is too short for a trial")
    trial = _Trial(model)
    with running_on(model.device):
        verdict = trial.verdict()
    if trial.telling:
        _verdicts.keep(key, verdict)
    return verdict


class _Trial:
    def __init__(self, model: Model) -> None:
        self.telling = False  # whether the weights have made a token's logits depend on the tokens before it
        self._module = copy_without_hooks(model.plain)
        self._forward, self._callers_code = model.caller(self._module), model.callers_code()
        self._opaque = model.is_opaque()
        self._widened = model.dtype != torch.float32 and not (self._callers_code or self._opaque)
        self._stepwise = False  # which of `_whole` and `_step_by_step` is the truth
        self._expected: dict[int, Tensor] = {}  # by attempt
        self._sizes = 0, 0

    def verdict(self) -> Verdict:
        """A patch may tell prompts from later tokens, and a recurrent layer's step may differ from its scan.

        Such models are held to what HF's `generate` would get. A model that brings its own class may not work there.
        """
        truths = [False]
        if self._module.__class__.__module__.startswith("transformers."):
            truths = [True] if self._callers_code else [False] + [True] * support.is_recurrent(self._module.config)
        for stepwise in truths:
            self._stepwise, self._expected, cause = stepwise, {}, self._why_no_padding()
            for batching in list(Batching)[bool(cause) :]:
                if (fault := self._fault(batching)) is None:
                    return Verdict(batching, cause, stepwise or bool(self._callers_code), *self._sizes)
                cause = fault
        return Verdict(None, cause)

    @property
    def _tolerance(self) -> float:
        dtype = torch.float32 if self._widened else self._module.dtype
        return max(_LEAST_TOLERANCE, _MARGIN * rounding(self._module.device, dtype, self._opaque))

    def _why_no_padding(self) -> str | None:
        """What may depend on the padded length at lengths that no trial reaches."""
        if self._module.config.is_encoder_decoder:
            return "it is an encoder-decoder"
        if self._callers_code:
            return f"it has {self._callers_code[0].name}"
        for kind in {part.__class__ for part in self._module.modules() if not isinstance(part, PreTrainedModel)}:
            names = getattr(getattr(inspect.unwrap(kind.forward), "__code__", None), "co_names", ())
            if "arange" in names and ("get_seq_length" in names or "get_query_offset" in names):
                return f"{kind.__name__} takes its positions from the cache's length"
        return None

    def _fault(self, batching: Batching) -> str | None:
        try:
            with Widened() if self._widened else nullcontext():
                for attempt in range(_ATTEMPTS):
                    if (fault := self._attempt(batching, attempt)) is None:
                        return None
                return fault
        except Exception as error:  # a model that does not fit may raise anything
            if self._widened and isinstance(error, RuntimeError):  # there may be no room or no kernel for float32
                self._widened, self._expected = False, {}
                return self._fault(batching)
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return raised("a trial", error)

    def _attempt(self, batching: Batching, seed: int) -> str | None:
        config, random = self._module.config, np.random.default_rng(seed)
        ids = ordinary_ids(config)
        prompts, tokens = [random.choice(ids, size) for size in _PROMPTS], random.choice(ids, 4, replace=len(ids) < 4)
        families = [Family(random.choice(ids, _SOURCE * config.is_encoder_decoder), size) for size in _PROMPTS]
        passes = CachedPasses(self._module, self._forward, batching, stepwise=False)

        def sequence(prompt: int, path: Sequence[int]) -> np.ndarray:
            return np.concatenate([prompts[prompt], tokens[list(path)]])

        states: dict[Hashable, hf_cache.State] = {}
        for rows in _STEPS:
            wanted = [Wanted(families[prompt], key_of(sequence(prompt, path))) for prompt, path in rows]
            passes.compute(wanted, _PLAIN, forget=families)
            states |= {row: family.states[key] for row, (family, key) in zip(rows, wanted, strict=True)}
            if batching is not Batching.NONE and not hf_cache.is_stackable(states[rows[0]].cohort.cache):
                return "its kind of cache cannot be put together from rows"
        if seed not in self._expected:
            alone = self._step_by_step if self._stepwise else self._whole
            each = [alone(families[prompt], sequence(prompt, path)) for prompt, path in _CHECKED]
            self._expected[seed] = torch.stack(each).float()
        expected, found = self._expected[seed], torch.stack([states[row].logits for row in _CHECKED]).float()
        self.telling = bool(relative_errors(expected[1:2], expected[2:3]) > _MARGIN * self._tolerance)
        short, long = (hf_cache.bytes_in(states[prompt, ()].cohort) for prompt in (0, 3))
        each_token = max(0, long - short) // (_PROMPTS[3] - _PROMPTS[0])
        self._sizes = short, each_token + short // _SOURCE * config.is_encoder_decoder
        if (error := float(relative_errors(found, expected).max())) > self._tolerance:
            return f"in a trial its logits were up to {error:.2%} off those of each row alone"
        return None

    def _whole(self, family: Family, tokens: np.ndarray) -> Tensor:
        """The logits after `tokens`, from one pass without a cache."""
        has_encoder = self._module.config.is_encoder_decoder
        given = {"input_ids": family.source, "decoder_input_ids": tokens} if has_encoder else {"input_ids": tokens}
        inputs = {name: torch.tensor(ids[None], device=self._module.device) for name, ids in given.items()}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        return self._forward(**inputs, use_cache=False, return_dict=True).logits[0, -1]

    def _step_by_step(self, family: Family, tokens: np.ndarray) -> Tensor:
        """The same from the prompt and then each token, with the arguments that the model asks HF's `generate` for."""
        module = self._module
        ids, source = (torch.tensor(one[None], device=module.device) for one in (tokens, family.source))
        name = cache_name(module)
        given: dict[str, Any] = {name: hf_cache.empty_cache(module), "use_cache": True}
        if module.config.is_encoder_decoder:
            encoded = caller(module.get_encoder(), self._callers_code)(input_ids=source, return_dict=True)
            given |= {"encoder_outputs": encoded, "attention_mask": torch.ones_like(source)}
        for stop in range(family.prompt_length, len(tokens) + 1):
            if not module.config.is_encoder_decoder:
                given["attention_mask"] = torch.ones_like(ids[:, :stop])
                if takes(module, "position_ids"):
                    given["position_ids"] = given["attention_mask"].cumsum(1) - 1
            first = stop == family.prompt_length
            inputs = module.prepare_inputs_for_generation(
                ids[:, :stop], next_sequence_length=None if first else 1, is_first_iteration=first, **given
            )
            output = self._forward(**inputs, return_dict=True)
            given[name] = output.get(name, given[name])
        return output.logits[0, -1]
