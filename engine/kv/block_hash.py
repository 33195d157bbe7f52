"""A sequence of tokens, and the hashes under which its blocks are found again."""

import hashlib
from collections.abc import Sequence

import numpy as np

from decodelab.engine.inputs.media import Features


class Prefix:
    """A full block's hash covers the model's `fingerprint`, the encoder's input and every token up to the block's end.

    Each block of the encoder's output depends on all its input, so those have hashes whether full or not. Without a
    fingerprint there are no hashes.

    Where `features` stand in place of tokens or of the encoder's output, the hashes cover their content too.

    A prompt's last token starts its rows' paths, and is not among `tokens`. For a model that must see each prompt
    whole it is given as `last`, and its keys then follow the others in the prompt's blocks.
    """

    def __init__(
        self,
        source: Sequence[int] | np.ndarray,
        tokens: Sequence[int] | np.ndarray,
        block_size: int,
        fingerprint: bytes | None,
        last: int | None = None,
        features: Features | None = None,
    ) -> None:
        self.source, self.tokens = np.asarray(source, "<i4"), np.asarray(tokens, "<i4")
        self.fingerprint, self.last, self.block_size = fingerprint, last, block_size
        self.encoded = features if len(self.source) else None
        self.fed = None if len(self.source) else features
        self.hashes: list[bytes] = []
        self.source_hashes: list[bytes] = []
        if fingerprint is None:
            return
        head = fingerprint + np.array([block_size, len(self.source)], "<i4").tobytes() + self.source.tobytes()
        head += self.encoded.key if self.encoded else b""
        chain = self._chain = hashlib.blake2s(head, digest_size=16)
        whole = chain.digest()
        for start in range(0, len(self.source), block_size):
            self.source_hashes.append(hashlib.blake2s(whole + start.to_bytes(4), digest_size=16).digest())
        raw, step = self.tokens.tobytes(), 4 * block_size
        for stop in range(step, len(raw) + 1, step):
            chain.update(raw[stop - step : stop])
            if self.fed:
                chain.update(self.fed.marks(stop // 4 - block_size, stop // 4))
            self.hashes.append(chain.digest())

    def next_hash(self, following: np.ndarray) -> bytes | None:
        """That of the first block which its tokens leave unfilled, if the `following` ones fill it."""
        rest = self.tokens[len(self.hashes) * self.block_size :]
        following = following[: self.block_size - len(rest)]
        if self.fingerprint is None or len(rest) + len(following) < self.block_size:
            return None
        chain = self._chain.copy()
        chain.update(rest.tobytes() + following.astype("<i4").tobytes())
        if self.fed:
            start = len(self.hashes) * self.block_size
            chain.update(self.fed.marks(start, start + self.block_size))
        return chain.digest()

    def plain_until(self, start: int) -> int:
        """The first place from `start` on at which a vector is fed, or else the number of its tokens."""
        if not self.fed:
            return len(self.tokens)
        return int(min(self.fed.places[self.fed.within(start, len(self.tokens))], default=len(self.tokens)))
