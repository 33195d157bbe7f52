"""A request as the caller states it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from decodelab.engine.inputs.options import checked_options

if TYPE_CHECKING:
    from decodelab.engine.protocol.strategy import Strategy

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids or chat messages."""


class Request:
    """A prompt with its own strategy and options. What it leaves out comes from the call to `generate`.

    `record` is for strategies and their scorers: whatever else is known of the prompt, such as its line in a data file.
    A request may also have one of `images`, `audio` and `inputs_embeds` [length, hidden]; see docs/media.md.
    """

    def __init__(
        self,
        prompt: Prompt | None = None,
        strategy: "Strategy | None" = None,
        *,
        id: str | None = None,
        record: Mapping[str, Any] | None = None,
        images: Any = None,
        audio: Any = None,
        inputs_embeds: Tensor | None = None,
        **options: object,
    ) -> None:
        if record is not None and not isinstance(record, Mapping):
            raise TypeError(f"record must be a mapping, not {record!r:.80}")
        if id is not None and not isinstance(id, str):
            raise TypeError(f"id must be a string, not {id!r}")
        self.images: tuple[Any, ...] = _several(images)
        self.audio = audio
        self.inputs_embeds = None if inputs_embeds is None else _checked_embeddings(inputs_embeds)
        if prompt is None and not self.images and audio is None and inputs_embeds is None:
            raise TypeError("each prompt must be a string, a list of token ids or a list of chat messages, not None")
        self.prompt: Prompt = "" if prompt is None else prompt
        self.strategy = strategy
        self.id = id
        self.record: Mapping[str, Any] = {} if record is None else record
        self.options: Mapping[str, Any] = checked_options(options)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({self.prompt!r}, {self.strategy!r}, id={self.id!r}{options})"


def _several(images: Any) -> tuple[Any, ...]:
    return () if images is None else tuple(images) if isinstance(images, list | tuple) else (images,)


def _checked_embeddings(given: Any) -> Tensor:
    """A batch of one will do."""
    if not isinstance(given, Tensor) or not given.is_floating_point():
        kind = given.dtype if isinstance(given, Tensor) else type(given).__name__
        raise TypeError(f"inputs_embeds must be a tensor of floating-point numbers, not {kind}")
    if given.ndim != 2 and given.shape[:-2] != (1,):
        raise ValueError(f"inputs_embeds must have the shape [length, hidden], not {list(given.shape)}")
    return given if given.ndim == 2 else given[0]
