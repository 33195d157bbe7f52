"""A request's options: their names, their checks and their defaults. The manual says what each does."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

from decodelab.engine.base import checks

MAX_WORDS = 100_000  # in one list
MAX_WORD_TOKENS = 1_000_000  # in one list, all words together

# The options that say how a prompt becomes tokens, whatever comes after it.
ENCODING_OPTIONS = ("chat_template_kwargs", "continue_final_message", "add_special_tokens")
# Arguments of `apply_chat_template` that never reach the template.
_NOT_FOR_TEMPLATES = (
    *("conversation", "messages", "continue_final_message", "tokenize", "tokenizer_kwargs"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
)

Word = tuple[int, ...]
Check = Callable[[str, Any], object]


def _listed(name: str, value: Any, of: str) -> list | tuple:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list of {of}, not {value!r:.60}")
    if len(value) > MAX_WORDS:
        raise ValueError(f"{name} has {len(value):,} entries; the limit is {MAX_WORDS:,}")
    return value


def _words(name: str, value: Any) -> tuple[Word, ...]:
    words = [_listed(f"each entry of {name}", word, "token ids") for word in _listed(name, value, "lists of token ids")]
    if not all(words):
        raise ValueError(f"{name} holds an empty word")
    if sum(map(len, words)) > MAX_WORD_TOKENS:
        raise ValueError(f"{name} has more than {MAX_WORD_TOKENS:,} tokens, which is the limit")
    for _, token in dict.fromkeys((type(token), token) for token in itertools.chain(*words)):
        checks.integer(f"each id in {name}", token, 0)
    return tuple(tuple(map(int, word)) for word in words)


def _biases(name: str, value: Any) -> tuple[tuple[Word, float], ...]:
    pairs = _listed(name, list(value.items()) if isinstance(value, Mapping) else value, "[token ids, bias] pairs")
    for pair in pairs:
        if not (isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], Real)):
            raise TypeError(f"{name} must be a list of [token ids, bias] pairs, and holds {pair!r:.60}")
        if not float(pair[1]) < math.inf:
            raise ValueError(f"a bias in {name} must be finite or -inf, not {pair[1]}")
    words = _words(name, [word for word, _ in pairs])
    return tuple({word: float(bias) for word, (_, bias) in zip(words, pairs, strict=True)}.items())  # the last wins


def strings(name: str, value: Any) -> tuple[str, ...]:
    listed = _listed(name, [value] if isinstance(value, str) else value, "strings")
    for string in listed:
        if not isinstance(string, str):
            raise TypeError(f"{name} must be a list of strings, and holds {string!r:.60}")
        if not string:
            raise ValueError(f"{name} holds an empty string")
    return tuple(listed)


def _function(name: str, value: Any) -> Callable:
    if not callable(value) or isinstance(value, type):
        raise TypeError(f"{name} must be callable, such as an instance of a class, not {value!r:.60}")
    return value


def _functions(name: str, value: Any) -> tuple[Callable, ...]:
    if isinstance(value, list | tuple):  # HF's lists may be nested
        return tuple(one for part in value for one in _functions(name, part))
    return (_function(f"each entry of {name}", value),)


def _template_arguments(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must map the names of a chat template's arguments to values, not {value!r:.60}")
    for key in _NOT_FOR_TEMPLATES:
        if key in value:
            hint = "give it as an option of its own" if key in _CHECKS else "it is no argument of a template"
            raise ValueError(f"{name} cannot hold {key}: {hint}")
    return dict(value)


def _language(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise TypeError(f"{name} must be a code such as 'fr', or a name, not {value!r:.60}")
    return value.strip()


_count = partial(checks.integer, least=0)
_CHECKS: dict[str, Check] = {
    "max_new_tokens": partial(checks.integer, least=1),
    "min_new_tokens": _count,
    "eos_token_id": checks.token_ids,
    "ignore_eos": checks.boolean,
    "stop_token_ids": checks.token_ids,
    "stop_strings": strings,
    "stopping_criteria": _functions,
    "frequency_penalty": checks.finite,
    "presence_penalty": checks.finite,
    "sequence_bias": _biases,
    "repetition_penalty": checks.positive,
    "no_repeat_ngram_size": partial(checks.integer, least=0, most=2**31),
    "bad_words_ids": _words,
    "bad_words": strings,
    "bad_words_scope": partial(checks.choice, allowed=("all", "output")),
    "prefix_allowed_tokens_fn": _function,
    "decoder_start_token_id": _count,
    "forced_bos_token_id": _count,
    "forced_eos_token_id": lambda name, value: checks.token_ids(name, value) or None,
    "suppress_tokens": checks.token_ids,
    "begin_suppress_tokens": checks.token_ids,
    "logits_processor": _functions,
    "logprobs": _count,
    "logprobs_of": partial(checks.choice, allowed=("raw", "processed")),
    "output_scores": checks.boolean,
    "output_logits": checks.boolean,
    "trace": checks.boolean,
    "keep_cache": checks.boolean,
    "chat_template_kwargs": _template_arguments,
    "continue_final_message": checks.boolean,
    "add_special_tokens": checks.boolean,
    "skip_special_tokens": checks.boolean,
    "truncate_prompt": partial(checks.choice, allowed=("left", "right")),
    "language": _language,
    "task": partial(checks.choice, allowed=("transcribe", "translate")),
}
OPTION_NAMES = tuple(_CHECKS)


@dataclass(frozen=True)
class Options:
    max_new_tokens: int = 20
    min_new_tokens: int = 0
    eos_token_id: tuple[int, ...] = ()
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    stopping_criteria: tuple[Callable, ...] = ()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    sequence_bias: tuple[tuple[Word, float], ...] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[Word, ...] = ()
    bad_words: tuple[str, ...] = ()
    bad_words_scope: str = "all"
    prefix_allowed_tokens_fn: Callable | None = None
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] | None = None
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    logits_processor: tuple[Callable, ...] = ()
    logprobs: int | None = None
    logprobs_of: str = "raw"
    output_scores: bool = False
    output_logits: bool = False
    trace: bool = False
    keep_cache: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = field(default=None, hash=False)
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    truncate_prompt: str | None = None
    language: str | None = None
    task: str | None = None

    def __post_init__(self) -> None:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})")
        if self.logprobs is None and self.logprobs_of != "raw":
            raise ValueError("logprobs_of needs logprobs: the number of alternatives to give for each token, or 0")

    @property
    def eos(self) -> tuple[int, ...]:
        """The EOS ids that end this request."""
        return () if self.ignore_eos else self.eos_token_id

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Every token that ends it."""
        return tuple(dict.fromkeys(self.eos + self.stop_token_ids))

    @property
    def has_callbacks(self) -> bool:
        return bool(self.logits_processor or self.prefix_allowed_tokens_fn or self.stopping_criteria)


def checked_options(options: Mapping[str, object], allowed: Collection[str] = OPTION_NAMES) -> dict[str, Any]:
    """None stands for the default, which turns off what the model or the call had set."""
    checks.known("option", options, allowed)
    return {
        name: getattr(Options, name) if value is None else _CHECKS[name](name, value) for name, value in options.items()
    }


def merged(call: Mapping[str, Any], request: Mapping[str, Any]) -> dict[str, Any]:
    """A request's checked options win over those of its call; among a template's arguments, one by one."""
    options, name = {**call, **request}, "chat_template_kwargs"
    if call.get(name) and request.get(name):
        options[name] = call[name] | request[name]
    return options
