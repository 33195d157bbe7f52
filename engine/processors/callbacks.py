"""The user's own Python in a step: logit processors, `prefix_allowed_tokens_fn` and stopping criteria."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import StopStringCriteria

from decodelab.engine.inputs.batch_row import shown_prompt
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.processors.processor import Processor
from decodelab.engine.state.hf_order import hf_order
from decodelab.engine.text.detokenizer import CHARACTER, Detokenizer
from decodelab.kernels.row_table import RowTable, Status

_CERTAIN = 1e4

# HF's processors that remember earlier calls, or expect a fixed number of rows.
_STATEFUL = (
    "ClassifierFreeGuidanceLogitsProcessor",
    "EncoderNoRepeatNGramLogitsProcessor",
    "EncoderRepetitionPenaltyLogitsProcessor",
    "PrefixConstrainedLogitsProcessor",
    "SynthIDTextWatermarkLogitsProcessor",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor",
)
# The option that each of HF's classes implements.
BUILT_IN = {
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
}


@dataclass
class _State:
    value: Any
    after: dict[int, "_State"] = field(default_factory=dict)


@functools.lru_cache(16)
def stop_criterion(tokenizer: Any, strings: tuple[str, ...], size: int) -> Callable:
    """HF's own matcher, so that a search stops where HF's does. Making one reads the vocabulary's `size` tokens.

    HF has none for a tokenizer that cannot spell its probe "abcdef", or whose tokens it cannot read one by one.
    """
    try:
        return StopStringCriteria(tokenizer, list(strings))
    except Exception as error:  # a tokenizer without an unknown token raises a bare one
        detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)

        def spells(text: str) -> bool:
            return text in detokenizer.decode(tokenizer.encode(text, add_special_tokens=False))

        if isinstance(error, ValueError) and spells("abcdef") and not any(map(spells, strings)):
            raise ValueError(f"this tokenizer cannot match the stop_strings {list(strings)} ({error})") from error
        return functools.partial(_completed, detokenizer, strings)


def _completed(detokenizer: Detokenizer, strings: tuple[str, ...], ids: Tensor, scores: object, **_: object) -> Tensor:
    """HF's rule, by decoding: whether one of `strings` ends inside each row's last token."""
    longest, found = max(map(len, strings)), []
    for row in ids[:, -CHARACTER * (longest + 3) :].tolist():
        before, new = detokenizer.ending(row[:-1], longest), detokenizer.after(row[:-1]).rest(row[-1:])
        found.append(any(stop in before[max(0, len(before) - len(stop) + 1) :] + new for stop in strings))
    return torch.tensor(found, dtype=torch.bool, device=ids.device)


def check(specs: Sequence[RequestSpec]) -> None:
    """Refuse the HF processors that would give wrong results without a word."""
    users = Counter(id(inspect.unwrap(one)) for spec in specs for one in spec.options.logits_processor)
    for spec in specs:
        for processor in map(inspect.unwrap, spec.options.logits_processor):
            name, kinds = type(processor).__name__, {kind.__name__ for kind in type(processor).__mro__}
            if kinds.intersection(_STATEFUL) and not spec.as_in_hf:
                strategy = type(spec.strategy).__name__
                raise ValueError(f"logits_processor: {name} depends on HF's rows, which {strategy} does not keep")
            if kinds.intersection(_STATEFUL) and users[id(processor)] > 1:
                raise ValueError(f"logits_processor: {name} is tied to one batch, so each prompt needs one of its own")
            if (option := BUILT_IN.get(name)) and getattr(spec.options, option) != getattr(type(spec.options), option):
                raise ValueError(f"logits_processor: {name} would replace {option}; give only one of them")


def constrain(spec: RequestSpec, rows: RowTable, scores: Tensor, lost: Tensor | None) -> None:
    if allowed := spec.options.prefix_allowed_tokens_fn:

        def processor(ids: Tensor, values: Tensor) -> Tensor:
            mask, vocab = torch.full_like(values, -torch.inf), values.shape[1]
            for row, line in zip(ids, mask, strict=True):
                tokens = torch.as_tensor(list(allowed(spec.index, row)), dtype=torch.int64)
                if ((tokens >= 0) & (tokens < vocab)).all():
                    line[tokens.to(line.device)] = 0
                elif lost is None:
                    spec.fail(f"prefix_allowed_tokens_fn allowed an id outside the vocabulary (0 to {vocab - 1})")
                else:
                    line.fill_(torch.nan)
            # As in HF, the function prevails where earlier bans would leave the request nothing.
            empty = (values + mask).isneginf().all(1, keepdim=True)
            return mask.where(empty if spec.bounds.lanes else empty.all(), values + mask)

        _apply(spec, [processor], rows, scores, lost)


def process(spec: RequestSpec, rows: RowTable, scores: Tensor, lost: Tensor | None) -> None:
    if spec.options.logits_processor:
        _apply(spec, spec.options.logits_processor, rows, scores, lost)


def stops(spec: RequestSpec, rows: RowTable, parent: Tensor, token: Tensor, ask: Tensor | None) -> Tensor:
    """Which candidates [n] its stop strings end, or its stopping criteria. Those see only what `ask` marks."""
    stopped, criteria = torch.zeros_like(token, dtype=torch.bool), spec.options.stopping_criteria
    if criteria:
        asked = slice(None) if ask is None else ask
        stopped[asked] = _stopped(spec, criteria, rows, parent[asked], token[asked])
    if spec.stop_strings:
        stopped |= _stopped(spec, [spec.stop_strings], rows, parent, token)
    return stopped


def first_stop_string(spec: RequestSpec, path: np.ndarray, given: np.ndarray, device: torch.device) -> int:
    """How many of the `given` tokens can follow the generated ones, `path`, before one completes a stop string."""
    if spec.stop_strings is None:
        return len(given)
    reach = CHARACTER * (max(map(len, spec.options.stop_strings)) + 3)  # no matcher looks further back
    before = np.concatenate([shown_prompt(spec), path])[1 - reach :]
    ids = torch.tensor(np.concatenate([before, given]), dtype=torch.int64, device=device)
    windows = [ids[None, :stop] for stop in range(len(before) + 1, min(reach, len(ids) + 1))]
    windows += [ids.unfold(0, reach, 1)] if len(ids) >= reach else []
    return [*torch.cat([spec.stop_strings(window, None) for window in windows]).tolist(), True].index(True)


def _stopped(spec: RequestSpec, criteria: Sequence[Callable], rows: RowTable, parent: Tensor, token: Tensor) -> Tensor:
    # An unused candidate takes the first row's place, so that under HF's strategies all go in one call.
    parent, grows = parent.where(rows.status[parent] <= Status.PARKED, 0), token >= 0
    length, stopped = rows.length[parent] + grows, torch.zeros_like(grows)
    end = length.clamp(max=rows.tokens.shape[1] - 1)[:, None]
    paths = rows.tokens[parent].scatter_add(1, end, (token * grows)[:, None])
    for which, ids in _by_length(spec, paths, length):
        for criterion in criteria:
            verdict = criterion(ids, None)
            if verdict is None or (verdict := torch.as_tensor(verdict)).shape not in ((), (1,), which.shape):
                raise ValueError(f"the stopping criterion {_name(criterion)} must return a bool for each row")
            stopped[which] |= verdict.to(token.device, torch.bool)
    return stopped


def _apply(
    spec: RequestSpec, processors: Sequence[Callable], rows: RowTable, scores: Tensor, lost: Tensor | None
) -> None:
    """In place on `scores` [scored, vocab]. Where HF would hold a dead row, a copy of the first one stands in.

    With `lost` [scored], the rows are guesses that may never be taken. NaN there fails nothing, and marks its row.
    """
    if spec.as_in_hf:
        order, real = (
            part[0] for part in hf_order(rows.status[None], rows.branch[None], spec.bounds.rows, spec.bounds.lanes)
        )
    else:
        (order,) = (rows.status == Status.LIVE).nonzero(as_tuple=True)
        real = torch.ones_like(order, dtype=torch.bool)
    for which, ids in _by_length(spec, rows.tokens[order], rows.length[order]):
        values = _bounded(scores[order[which]])
        given, spoiled = values.isnan().any(1), torch.zeros_like(real[which])  # a model's NaN is no processor's fault
        for processor in processors:
            shape = values.shape
            values = processor(_states(spec, processor, ids) if isinstance(processor, Processor) else ids, values)
            if not isinstance(values, Tensor) or values.shape != shape:
                raise ValueError(
                    f"the logits processor {_name(processor)} must return a tensor of the shape {list(shape)}"
                )
            spoiled |= values.isnan().any(1)
            if lost is None and (spoiled & real[which] & ~given).any():
                spec.fail(f"the scores hold NaN after the logits processor {_name(processor)}")
        if lost is not None:
            lost[order[which][real[which] & (spoiled | given)]] = True
            values = values.masked_fill((spoiled | given)[:, None], -torch.inf)
        scores[order[which][real[which]]] = _bounded(values[real[which]]).to(scores.dtype)


def _bounded(scores: Tensor) -> Tensor:
    """In place. Nothing could be drawn from +inf, with which some processors force a token, or a draft overflows."""
    return scores.nan_to_num_(torch.nan, _CERTAIN, -torch.inf)


def _name(callback: Callable) -> str:
    callback = inspect.unwrap(callback)
    return getattr(callback, "__name__", type(callback).__name__)


def _by_length(spec: RequestSpec, paths: Tensor, length: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each distinct length, its entries and their `input_ids` [entries, prompt + length]."""
    if "prompt" not in spec.memory:
        spec.memory["prompt"] = torch.tensor(shown_prompt(spec), dtype=torch.int64, device=paths.device)
    for size in length.unique().tolist():
        (which,) = (length == size).nonzero(as_tuple=True)
        yield which, torch.cat([spec.memory["prompt"].expand(len(which), -1), paths[which, 1 : size + 1]], 1)


def _states(spec: RequestSpec, processor: Processor, ids: Tensor) -> list[Any]:
    if id(processor) not in spec.memory:
        spec.memory[id(processor)] = _State(processor.start(list(spec.prompt)))
    states = []
    for path in ids[:, len(shown_prompt(spec)) :].tolist():
        state = spec.memory[id(processor)]
        for token in path:
            if token not in state.after:
                state.after[token] = _State(processor.advance(state.value, token))
            state = state.after[token]
        states.append(state.value)
    return states
