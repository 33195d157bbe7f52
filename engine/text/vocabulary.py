"""Telling whether what was made from a tokenizer's vocabulary still holds."""

from collections.abc import Hashable
from typing import Any


def version_of(tokenizer: Any) -> Hashable:
    """It changes when tokens are added. Unlike `len(tokenizer)`, it does not read the whole vocabulary."""
    return tokenizer.vocab_size, len(tokenizer.added_tokens_decoder)
