"""A span's own options, and how they combine with those of its request."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from decodelab.engine.base.errors import no_tokenizer
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import ENCODING_OPTIONS, OPTION_NAMES, Options, checked_options, strings
from decodelab.engine.processors.stop_strings import stop_matcher

_OF_THE_REQUEST = (
    *("eos_token_id", "ignore_eos", "decoder_start_token_id", "forced_bos_token_id"),
    *("output_scores", "output_logits", "trace", "keep_cache"),
    *(*ENCODING_OPTIONS, "skip_special_tokens", "truncate_prompt"),
)
_OF_A_SPAN = tuple(name for name in OPTION_NAMES if name not in _OF_THE_REQUEST)
_MOST_KEPT = 1024


@dataclass(frozen=True, eq=False)
class Rules:
    """Those of a request or of a span, apart from its limits."""

    own: Options
    combined: Options  # with all that are around it, as far as one set of options can say that
    stop_strings: Callable | None  # the matcher of its own


class RuleBook:
    """Makes each distinct set of rules once for a call, so that its spans share their word lists and processors."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._resolve, self._tokenizer = Resolver(model, tokenizer), tokenizer
        self._known: dict[Hashable, tuple[Rules, object]] = {}  # the second is kept for the sake of ids

    def inside(self, outer: Rules, given: Mapping[str, object]) -> tuple[Rules, int | None, int]:
        """The rules of a span with the arguments `given`, its `max_new_tokens` and its `min_new_tokens`."""
        options = _checked(given)
        most, least = options.pop("max_new_tokens", None), options.pop("min_new_tokens", 0)
        if most is not None and least > most:
            raise ValueError(f"min_new_tokens ({least}) exceeds max_new_tokens ({most})")
        key = id(outer.combined), *((name, _by_identity(name, value)) for name, value in options.items())
        if key not in self._known:
            if len(self._known) == _MOST_KEPT:
                self._known.clear()
            if options.get("stop_strings") and self._tokenizer is None:
                raise no_tokenizer("until")
            own = self._resolve.on_top(outer.combined, options)
            matcher = stop_matcher(self._tokenizer, own.stop_strings) if own.stop_strings else None
            combined = _combined(outer.combined, own)
            own = replace(own, eos_token_id=(), stop_token_ids=options.get("stop_token_ids", ()))
            self._known[key] = Rules(own, combined, matcher), (outer, options)
        return self._known[key][0], most, least


def changed(options: Options, **fields: object) -> Options:
    """As `dataclasses.replace`, which would take as long as all the rest of a span's preparation."""
    other = copy.copy(options)
    vars(other).update(fields)
    return other


def _checked(given: Mapping[str, object]) -> dict[str, Any]:
    """`until` becomes `stop_strings`."""
    for name in given:
        if name in _OF_THE_REQUEST:
            raise TypeError(f"{name} holds for the whole request, so give it to the engine and not to a span")
    options = checked_options({k: v for k, v in given.items() if k != "until" and v is not None}, _OF_A_SPAN)
    if (until := given.get("until")) is not None:
        options["stop_strings"] = strings("until", until) + options.get("stop_strings", ())
    return options


def _by_identity(name: str, value: Any) -> Hashable:
    """A callback may have no hash, or be equal to one with another state."""
    if name == "prefix_allowed_tokens_fn":
        return id(value)
    return tuple(map(id, value)) if name in ("logits_processor", "stopping_criteria") else value


def _combined(outer: Options, own: Options) -> Options:
    biases = Counter(dict(outer.sequence_bias))
    biases.update(dict(own.sequence_bias))
    allowed = outer.prefix_allowed_tokens_fn, own.prefix_allowed_tokens_fn
    asking = [options for options in (outer, own) if options.logprobs is not None]
    if len({options.logprobs_of for options in asking}) > 1:
        raise ValueError(
            f'a span asks for {own.logprobs_of} logprobs, so its request cannot have logprobs_of="{outer.logprobs_of}"'
        )
    return replace(
        outer,
        stop_token_ids=own.stop_token_ids,
        stopping_criteria=outer.stopping_criteria + own.stopping_criteria,
        sequence_bias=tuple(biases.items()),
        repetition_penalty=outer.repetition_penalty * own.repetition_penalty,
        # A repeated n-gram holds every shorter one.
        no_repeat_ngram_size=min(filter(None, (outer.no_repeat_ngram_size, own.no_repeat_ngram_size)), default=0),
        prefix_allowed_tokens_fn=functools.partial(_allowed_by_both, *allowed)
        if all(allowed)
        else allowed[0] or allowed[1],
        suppress_tokens=tuple(dict.fromkeys(outer.suppress_tokens + own.suppress_tokens)),
        logits_processor=outer.logits_processor + own.logits_processor,
        logprobs=max((options.logprobs or 0 for options in asking), default=None),
        logprobs_of=asking[0].logprobs_of if asking else "raw",
        keep_cache=False,
    )


def _allowed_by_both(first: Any, second: Any, index: int, ids: Tensor) -> list[int]:
    return list(set(map(int, first(index, ids))).intersection(map(int, second(index, ids))))
