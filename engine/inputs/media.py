"""What a prompt holds besides tokens. Whatever its kind, a model gets it as vectors at some of the prompt's places."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

Kind = Literal["inputs_embeds", "audio", "images"]


def raw_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


@dataclass(frozen=True, eq=False)
class Features:
    """What one model makes of a prompt's media.

    A causal model gets the vectors in place of the embeddings of the tokens at `places`. For an encoder-decoder they
    are the encoder's whole output.
    """

    places: np.ndarray  # ascending
    vectors: Tensor  # [places, size], on the CPU

    @cached_property
    def key(self) -> bytes:
        """Equal just for equal contents."""
        return hashlib.sha256(self._marks.tobytes()).digest()

    def within(self, start: int, stop: int) -> slice:
        """Those of its vectors that stand from the place `start` to `stop`."""
        return slice(*self.places.searchsorted([start, stop]).tolist())

    def marks(self, start: int, stop: int) -> bytes:
        """What a hash of the tokens from `start` to `stop` must cover besides their ids."""
        return self._marks[self.within(start, stop)].tobytes()

    @cached_property
    def _marks(self) -> np.ndarray:
        """For each vector: -1, which no token is, its place, and its hash."""
        rows = raw_bytes(self.vectors).reshape(len(self.places), -1)
        hashes = np.frombuffer(b"".join(hashlib.sha256(row).digest()[:16] for row in rows), "<i4").reshape(-1, 4)
        return np.column_stack([np.full(len(rows), -1), self.places, hashes]).astype("<i4")


@dataclass(eq=False)
class Media:
    """Of one prompt, or of all the rows of a batch that is given to the drop-in."""

    kind: Kind
    load: Callable[[], Mapping[str, Any]]  # the arguments of the model's forward method, which may be large
    has_ids: bool = True  # if not, the ids at its places are stand-ins that no processor or caller sees
    features: dict[Any, list[Features]] = field(default_factory=dict)  # by the model, for each row
