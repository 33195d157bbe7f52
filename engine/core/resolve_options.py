"""Options made ready for one model: its own ids added, words spelt in its tokens, and every id checked."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from decodelab.engine.base import checks
from decodelab.engine.base.errors import no_tokenizer
from decodelab.engine.inputs.options import MAX_WORD_TOKENS, Options, Word, checked_options
from decodelab.engine.models.support import vocab_size
from decodelab.engine.processors.hf_classes import BUILT_IN
from decodelab.engine.processors.processor import Processor

_ID_OPTIONS = (
    "eos_token_id",
    "stop_token_ids",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
)


def _shipped(model: Any, tokenizer: Any) -> dict[str, Any]:
    """All that the engine takes from a model's own settings. An id that the model cannot emit ends or bans nothing."""
    config, vocab = model.generation_config, vocab_size(model.config)

    def emitted(name: str, *sources: Any) -> list[int]:
        stated = [checks.token_ids(name, getattr(source, name, None), -(2**31)) for source in sources]
        return [token for token in itertools.chain(*stated) if 0 <= token < vocab]

    return {
        "eos_token_id": emitted("eos_token_id", model.config, config, tokenizer),
        "forced_bos_token_id": config.forced_bos_token_id,
        "forced_eos_token_id": config.forced_eos_token_id,
        "bad_words_ids": [word for word in config.bad_words_ids or () if word and 0 <= min(word) <= max(word) < vocab],
        "suppress_tokens": emitted("suppress_tokens", config),
        "begin_suppress_tokens": emitted("begin_suppress_tokens", config),
    }


def _start_token(model: Any) -> int:
    """As in HF, the BOS id stands in for a missing one."""
    for name in ("decoder_start_token_id", "bos_token_id"):
        for config in (model.generation_config, model.config):
            if (token := getattr(config, name, None)) is not None:
                return token
    raise ValueError("the model states no decoder_start_token_id or bos_token_id; pass decoder_start_token_id")


class Resolver:
    """Turns checked options into `Options` whose `bad_words` have gone into `bad_words_ids`."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._vocab, self._tokenizer = model, vocab_size(model.config), tokenizer
        self._own = _shipped(model, tokenizer)
        # Many requests share one long list.
        self._bans = functools.cache(functools.partial(_bans, tokenizer, self._vocab))
        self._ready: dict[object, tuple[Processor, Processor]] = {}  # the first is kept for the sake of its id

    def __call__(self, given: Mapping[str, Any]) -> Options:
        if not self._model.config.is_encoder_decoder:
            if given.get("decoder_start_token_id") is not None:
                raise ValueError("decoder_start_token_id is for encoder-decoders, and this model has no encoder")
        elif given.get("decoder_start_token_id") is None:
            given = {**given, "decoder_start_token_id": _start_token(self._model)}
        # One of HF's processors among the caller's takes the place of the model's own setting for it.
        kinds = [type(inspect.unwrap(processor)) for processor in given.get("logits_processor", ())]
        replaced = {*given, *(BUILT_IN.get(kind.__name__) for kind in kinds)}
        shipped = {name: value for name, value in self._own.items() if name not in replaced}
        options = Options(**checked_options(shipped), **given)
        for name in _ID_OPTIONS:
            value = getattr(options, name)
            _check_ids(name, [value] if isinstance(value, int) else value or (), self._vocab)
        _check_ids("sequence_bias", (max(word) for word, _ in options.sequence_bias), self._vocab)
        if options.logprobs is not None:
            checks.integer("logprobs", options.logprobs, 0, self._vocab)
        for name in ("bad_words", "stop_strings"):
            if getattr(options, name) and self._tokenizer is None:
                raise no_tokenizer(name)
        bans = self._bans(options.bad_words_ids, options.bad_words, options.eos)
        processors = tuple(
            self._made_ready(one, options.stop_ids) if isinstance(one, Processor) else one
            for one in options.logits_processor
        )
        return dataclasses.replace(options, bad_words=(), bad_words_ids=bans, logits_processor=processors)

    def on_top(self, options: Options, given: Mapping[str, Any]) -> Options:
        """A span's own options, which take nothing from the model, under its request's `options`."""
        unset = {name: getattr(Options, name) for name in self._own}
        stops = tuple(dict.fromkeys(options.stop_token_ids + given.get("stop_token_ids", ())))
        return self({**unset, **given, "eos_token_id": options.eos, "stop_token_ids": stops})

    def _made_ready(self, processor: Processor, stop_ids: tuple[int, ...]) -> Processor:
        """Once, so that the requests that share a processor still do."""
        if (key := (id(processor), stop_ids)) not in self._ready:
            self._ready[key] = processor, processor.for_tokenizer(self._tokenizer, stop_ids)
        return self._ready[key][1]


def _check_ids(name: str, ids: Iterable[int], vocab: int) -> None:
    checks.integer(name, max(ids, default=0), 0, vocab - 1)


def _bans(
    tokenizer: Any, vocab: int, words: tuple[Word, ...], strings: tuple[str, ...], eos: tuple[int, ...]
) -> tuple[Word, ...]:
    """As in HF, a word that is just an EOS id is dropped."""
    _check_ids("each id in bad_words_ids", itertools.chain(*words), vocab)
    spelt = [word for word in _spellings(tokenizer, strings) if max(word) < vocab] if strings else []
    return tuple(word for word in dict.fromkeys([*words, *spelt]) if len(word) > 1 or word[0] not in eos)


def _spellings(tokenizer: Any, strings: tuple[str, ...]) -> list[Word]:
    """Each string's tokens, with and without a leading space.

    Some tokenizers put a space before any text, so each form is also spelt after a line break, or after a digit
    where a line break would be read as a space.
    """
    if sum(map(len, strings)) > 4 * MAX_WORD_TOKENS:
        raise ValueError(f"bad_words has more than {4 * MAX_WORD_TOKENS:,} characters, which is the limit")
    forms = [space + (string.lstrip(" ") or string) for string in strings for space in ("", " ")]
    lead = "\n" if "\n" in tokenizer.decode(tokenizer.encode("\n", add_special_tokens=False)) else "0"
    texts = [lead, *forms, *(lead + form for form in forms)]
    lead_ids, *encoded = tokenizer(texts, add_special_tokens=False).input_ids
    alone = encoded[: len(forms)]
    after_lead = [ids[len(lead_ids) :] for ids in encoded[len(forms) :] if ids[: len(lead_ids)] == lead_ids]
    return [tuple(ids) for ids in alone + after_lead if ids]
