"""Tokens for text that follows other tokens. On its own, a text may be spelt with a space before it."""

from collections.abc import Iterator, Sequence

from decodelab.engine.base.errors import BadPrompt
from decodelab.engine.text.detokenizer import Detokenizer

_RECENT = 8  # characters
# Texts that seldom share a token with what follows them. Tokenizers differ in which they have, and keep.
_ANCHORS = ("\n", "0", "\N{SNOWMAN}", ".", "a")


def continuation(detokenizer: Detokenizer, before: Sequence[int], text: str) -> list[int]:
    """Tokens that add just `text` to the tokens `before`, which stay as they are."""
    detokenizer, tokenizer = detokenizer.spelt, detokenizer.tokenizer

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def after(*anchors: str) -> Iterator[list[int]]:
        for anchor in dict.fromkeys(anchors):
            try:
                start, both = encode(anchor), encode(anchor + text)
            except Exception:  # what a tokenizer raises for a text that it lacks, if it has no unknown token
                continue
            if both[: len(start)] == start:
                yield both[len(start) :]

    alone, cursor = encode(text), detokenizer.after(before)
    if detokenizer.outputs_stand_alone or cursor.rest(alone) == text:
        return alone
    recent, tried = detokenizer.ending(before, _RECENT), [alone]
    for ids in after(recent, *_ANCHORS, *recent):
        if cursor.rest(ids) == text:
            return ids
        tried.append(ids)

    # The tokenizer changes the text, as by dropping its case. It must still begin a word just if it did.
    for ids in tried:
        if (spelt := cursor.rest(ids)) and spelt[0].isspace() == text[0].isspace():
            return ids
    for ids in after(recent):  # it reads the two texts joined in this way itself
        return ids
    if tokenizer.is_fast and tokenizer.backend_tokenizer.decoder is None:  # its tokens are words, and have no spaces
        return alone
    raise BadPrompt(f"the tokenizer has no tokens that add {text!r:.60} to {recent!r} without changing the space")
