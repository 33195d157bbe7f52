"""Chat messages: their check, and the shape in which a tokenizer's template gets them."""

import functools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Message = dict[str, Any]
Render = Callable[[list[Message]], str]

_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_FIELDS = ("image", "images", "audio", "video", "videos")
_NEED_NO_READER = {"chat_template", "decodelab_date"}  # the template itself, and the date that every run passes
_PRINTED = re.compile(r"""text['"]: ?['"]TEXT\d+MARK""")  # a marked part, printed whole as Python or JSON


def is_chat(prompt: object) -> bool:
    """Whether it is meant as messages; `checked_messages` says whether they are sound."""
    if not isinstance(prompt, Sequence) or not prompt:
        return False
    return all(isinstance(message, Mapping) and "role" in message for message in prompt)


def checked_messages(messages: object) -> list[Message]:
    """Plain copies without the fields that are None, or a ValueError. Content is a string or a list of typed parts.

    The assistant's may be missing, and a tool's may be any data. Parts that are not text pass here, and fail only the
    request that holds them.
    """
    if not isinstance(messages, Sequence) or not is_chat(messages):
        raise ValueError(f"chat messages must be a list of mappings that each have a role, not {messages!r:.80}")
    checked = [{key: value for key, value in message.items() if value is not None} for message in messages]
    for number, message in enumerate(checked, 1):
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str):
            raise ValueError(f"the role of message {number} must be a string, not {role!r:.60}")
        if content is None:
            if role != "assistant":
                raise ValueError(f"message {number} has no content; only the assistant's may lack it")
        elif isinstance(content, list | tuple) and all(parts := [_part(one) for one in content]):
            message["content"] = parts
        elif not isinstance(content, str) and role != "tool":
            raise ValueError(
                f"the content of message {number} must be a string or a list of parts, such as "
                f'{{"type": "text", "text": "Hi"}}, not {content!r:.60}'
            )
    return checked


def _part(part: object) -> dict[str, Any] | None:
    """None if it is no part."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        return None
    fields = {key: value for key, value in part.items() if value is not None}  # a table's empty columns
    kind = fields.get("type") or next((key for key in (*_MEDIA_FIELDS, "image_url", "text") if key in fields), None)
    if kind in _TEXT_PARTS:
        return fields | {"type": "text"} if isinstance(fields.get("text"), str) else None
    return fields | {"type": kind} if isinstance(kind, str) else None


def _parts(message: Message) -> list[dict[str, Any]] | None:
    content = message.get("content")
    return content if isinstance(content, list) and all(isinstance(p, dict) and _part(p) for p in content) else None


def is_continued(last: Message, asked: bool | None) -> bool:
    """Whether the model goes on with the `last` message. A tool call is complete, and stands after the content."""
    calls_tool = bool(last.get("tool_calls") or last.get("function_call"))
    if asked and calls_tool:
        raise ValueError("continue_final_message cannot continue a tool call")
    return last["role"] == "assistant" and not calls_tool if asked is None else asked


def rendered(
    tokenizer: Any, given: object, continues: bool | None, arguments: Mapping[str, Any], images: bool = False
) -> str:
    """The prompt's text. It raises a ValueError, or whatever the template does.

    With `images`, the messages are from `with_image_parts`.
    """
    messages = checked_messages(given)
    _check_parts(messages, "image" if images else None)

    last = messages[-1]
    continues = is_continued(last, continues)
    if continues and not last.get("content"):
        last["content"] = ""

    template = tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
    _warn_of_unread(template, tuple(name for name, value in arguments.items() if value not in (None, [])))

    def render(shaped: list[Message]) -> str:
        settings = {"add_generation_prompt": not continues, **arguments}
        return tokenizer.apply_chat_template(shaped, tokenize=False, continue_final_message=continues, **settings)

    return render(list(map(_as_parts if images else _shape_for(render, messages), messages)))


def _check_parts(messages: list[Message], medium: str | None) -> None:
    """Besides text, parts may hold this `medium`."""
    for number, message in enumerate(messages, 1):
        others = [part["type"] for part in _parts(message) or () if _medium(part) not in ("text", medium)]
        if others := others + [key for key in _MEDIA_FIELDS if key in message]:
            taken = f"text and parts of the type {medium!r}" if medium else "text"
            raise ValueError(
                f"message {number} holds a part of the type {others[0]!r}, and the model gets only {taken}"
            )


def _medium(part: Mapping[str, Any]) -> str:
    return "image" if part["type"] == "image_url" else part["type"]


def has_media(messages: Sequence[Message]) -> bool:
    return any(part["type"] != "text" for one in messages and checked_messages(messages) for part in _parts(one) or ())


def media_of(messages: list[Message], medium: str) -> list[Any]:
    """What each part for an "image" or for "audio" holds, or None. It may stand under any of HF's keys."""
    _check_parts(messages, medium)
    found = []
    for part in (part for message in messages for part in _parts(message) or () if _medium(part) == medium):
        held = next((part[key] for key in (medium, "path", "url", "image_url") if key in part), None)
        found.append(held.get("url") if medium == "image" and isinstance(held, Mapping) else held)
    return found


def texts_of(messages: list[Message]) -> list[str]:
    return [part["text"] for message in messages for part in _parts(_as_parts(message)) or () if part["type"] == "text"]


def with_image_parts(messages: list[Message], count: int) -> list[Message]:
    """With an empty part for each of `count` images. If the messages have none, they begin the last user's message."""
    shaped = [_as_parts(message) for message in messages]
    if not media_of(messages, "image"):
        if not (users := [message for message in shaped if message["role"] == "user"]):
            raise ValueError("there is no user's message to hold the images")
        users[-1]["content"] = [{"type": "image"}] * count + users[-1]["content"]
    for message in shaped:
        if parts := _parts(message):
            message["content"] = [{"type": "image"} if _medium(part) == "image" else part for part in parts]
    return shaped


@functools.lru_cache(64)
def _warn_of_unread(template: str, names: tuple[str, ...]) -> None:
    """Once. It is no error, since one set of arguments may serve several models."""
    if unread := set(names) - set(re.findall(r"\w+", template)) - _NEED_NO_READER:
        logging.getLogger("decodelab").warning(
            "chat_template_kwargs: this chat template never reads %s, so the prompt is the same without it",
            ", ".join(sorted(unread)),
        )


def as_string(message: Message) -> Message:
    if (parts := _parts(message)) is not None:
        return message | {"content": "".join(part["text"] for part in parts)}
    return {"content": ""} | message


def _as_parts(message: Message) -> Message:
    content = message.get("content", "")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _shape_for(render: Render, messages: list[Message]) -> Callable[[Message], Message]:
    """Content stays as it was given, unless the template shows more of it as strings, or as parts.

    A template that gets the wrong shape may raise, but it may also print a list or leave the text out. So it is tried
    on these messages with marks in place of their texts.
    """
    marks: list[str] = []

    def mark() -> str:
        marks.append(f"TEXT{len(marks)}MARK")
        return marks[-1]

    def marked(message: Message) -> Message:
        if (parts := _parts(message)) is not None:
            return message | {"content": [{"type": "text", "text": mark()} for _ in parts]}
        return message | {"content": mark()} if isinstance(message.get("content"), str) else message

    trial, best, most = [marked(message) for message in messages], None, -1
    shapes: list[Callable[[Message], Message]] = [dict, as_string, _as_parts]
    for shape in shapes:
        try:
            text = render(list(map(shape, trial)))
        except Exception:  # a template is a program, and can raise anything
            continue
        if not _PRINTED.search(text) and (shown := sum(one in text for one in marks)) > most:
            best, most = shape, shown
        if most == len(marks):
            break
    return best or as_string
