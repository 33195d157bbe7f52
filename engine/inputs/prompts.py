"""From what a caller gives as a prompt to token ids."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from decodelab.engine.base.errors import BadPrompt, no_tokenizer
from decodelab.engine.inputs.options import Options
from decodelab.engine.text import chat

_DEFAULTS = Options()


def listed(name: str, values: Any, single: type | tuple[type, ...] = str) -> list[Any]:
    """`values` as a list; one of the type `single` stands for a list of one."""
    if isinstance(values, single):
        return [values]
    if isinstance(values, Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def as_ids(given: Any) -> list[int] | None:
    """None unless it is a list, array or tensor of integers."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, Sequence) or isinstance(given, str | bytes):
        return None
    kinds = set(map(type, given))
    if not all(issubclass(kind, Integral) and kind is not bool for kind in kinds):
        return None
    return list(given if kinds == {int} else map(int, given))


def encode(tokenizer: Any, prompt: Any, options: Options = _DEFAULTS) -> list[int]:
    """Text, token ids or chat messages. Token ids stay as they are."""
    if (ids := as_ids(prompt)) is not None:
        return ids
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(prompt, str) and not chat.is_chat(prompt):
        raise TypeError(
            "each prompt must be a string, a list of token ids or a list of chat messages with a role and "
            f"content, not {prompt!r:.80}"
        )
    special = options.add_special_tokens
    if not isinstance(prompt, str) and tokenizer is not None:
        prompt, special = chat_text(tokenizer, prompt, options), bool(special)  # a template writes its own
    check_text(tokenizer, prompt, "the prompt")
    if not prompt:
        return []
    if special is not None:
        return tokenizer(prompt, add_special_tokens=special, verbose=False)["input_ids"]
    start, text, end = _framed(tokenizer, prompt)
    if text[: len(start)] == start:
        start = []
    elif tokenizer.bos_token and prompt.lstrip().startswith(tokenizer.bos_token):
        start = [token for token in start if token != tokenizer.bos_token_id]
    return start + text + end


def check_used(options: Mapping[str, Any], given: Sequence[Any]) -> None:
    """Refuse an option for encoding that concerns none of the prompts that it was `given` for."""
    if not given or any(map(chat.is_chat, given)):
        return
    for name in ("chat_template_kwargs", "continue_final_message"):
        if options.get(name):
            raise ValueError(f"{name} is for chat messages, and was given only for text or token ids")
    if options.get("add_special_tokens") and not any(isinstance(prompt, str) for prompt in given):
        raise ValueError("add_special_tokens is for text and chat messages, and was given only for token ids")


def open_end(prompt: Any, options: Options) -> str:
    """The caller's own text that the model goes on from: a text prompt, or a last message that is continued."""
    if chat.is_chat(prompt):
        last = chat.checked_messages(prompt)[-1]
        return str(chat.as_string(last)["content"]) if chat.is_continued(last, options.continue_final_message) else ""
    return prompt if isinstance(prompt, str) else ""


def check_text(tokenizer: Any, text: str, what: str) -> None:
    if tokenizer is None:
        raise no_tokenizer("text")
    try:
        text.encode()
    except UnicodeError as error:  # a lone surrogate
        raise BadPrompt(f"{what} cannot be tokenised: {error}") from error


def chat_text(tokenizer: Any, messages: Any, options: Options, processor: Any = None) -> str:
    """With a `processor`, the messages may have parts for images, and its template comes before the tokenizer's."""
    arguments = options.chat_template_kwargs or {}
    if template := getattr(processor, "chat_template", None):
        arguments = {"chat_template": template["default"] if isinstance(template, Mapping) else template, **arguments}
    if not tokenizer.chat_template and not arguments.get("chat_template"):
        raise ValueError("a chat prompt needs a chat template, and this tokenizer has none")
    try:
        return chat.rendered(tokenizer, messages, options.continue_final_message, arguments, processor is not None)
    except Exception as error:  # a template is a program, and can raise anything
        cause = error if type(error) is ValueError else f"its template raised {type(error).__name__}: {error}"
        raise BadPrompt(f"the chat prompt cannot be tokenised: {cause}") from error


def _framed(tokenizer: Any, text: str) -> tuple[list[int], list[int], list[int]]:
    """The special tokens that the tokenizer puts before `text`, the text's own tokens, and those put after it."""
    encoded = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    start = len(list(itertools.takewhile(bool, added)))
    end = len(ids) - len(list(itertools.takewhile(bool, reversed(added[start:]))))
    return ids[:start], ids[start:end], ids[end:]


def truncated(tokenizer: Any, ids: list[int], side: str, room: int) -> list[int]:
    """At most `room` of `ids`. A BOS stays, and so does whatever else the tokenizer puts around a text."""
    if len(ids) <= room:
        return ids
    first = last = 0  # how many special tokens stay at each end
    if tokenizer is not None:
        start, _, end = _framed(tokenizer, "a")
        if start and ids[: len(start)] == start:
            first = len(start)
        elif ids[0] == tokenizer.bos_token_id:
            first = 1
        if ids[len(ids) - len(end) :] == end:
            last = len(end)
    kept = room - first - last
    if kept < 1:
        raise BadPrompt("truncate_prompt would leave nothing of the prompt")
    if side == "left":
        return ids[:first] + ids[len(ids) - last - kept :]
    return ids[: first + kept] + ids[len(ids) - last :]
