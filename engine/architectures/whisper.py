"""Whisper: its encoder hears audio, and the tokens that its decoder starts from name the language and the task."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE


def hears(config: Any) -> bool:
    return config.model_type == "whisper" and config.is_encoder_decoder


def frames(config: Any) -> int:
    """Of the features that the encoder takes. It has a position for every two."""
    return 2 * config.max_source_positions


def start_tokens(
    model: Any, settings: Any, start: int, language: str | None, task: str | None, first_logits: Callable[[], Tensor]
) -> list[int]:
    """As HF's `generate` makes them under the generation config `settings`, without timestamps.

    `first_logits` gives those after the `start` token, and is called only if the language must be detected.
    """
    languages, tasks = (getattr(settings, name, None) or {} for name in ("lang_to_id", "task_to_id"))
    if (language or task) and not (getattr(settings, "is_multilingual", True) and languages and tasks):
        raise ValueError("language and task are for a multilingual Whisper whose generation config lists them")
    language, task = language or getattr(settings, "language", None), task or getattr(settings, "task", None)
    following: list[int | None]
    if language or task:
        following = [_language_token(languages, language) if language else None, tasks[task or "transcribe"]]
    else:
        forced = getattr(settings, "forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None)
        following = [token for number, (place, token) in enumerate(forced or (), 1) if place == number] or [None]
    if following[0] is None and languages:
        candidates = sorted(languages.values())
        following[0] = candidates[int(first_logits()[candidates].argmax())]
    untimed = getattr(settings, "no_timestamps_token_id", None)
    return [token for token in (start, *following, None if following[-1] == untimed else untimed) if token is not None]


def _language_token(languages: dict[str, int], language: str) -> int:
    """From a code, a name in English, or the token's own text."""
    name = language.lower()
    token = languages.get(name, languages.get(f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"))
    if token is None:
        raise ValueError(f"this Whisper has no language {language!r}; give a code such as 'fr', or a name")
    return token
