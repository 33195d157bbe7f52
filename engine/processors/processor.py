"""The base class for a logit processor that has a state."""

from typing import Any

from torch import Tensor


class Processor:
    """A logit processor with a state for each row, which follows its tokens through forks and cuts.

    A state is any Python value. Rows with one path may share it, so it must never be changed in place. It is dropped
    with the last row that needs it.
    """

    def for_tokenizer(self, tokenizer: Any, stop_token_ids: tuple[int, ...]) -> "Processor":
        """Before any work: the processor to use with this tokenizer, and these EOS and stop ids. It may refuse them."""
        return self

    def start(self, prompt_ids: list[int]) -> Any:
        """The state before the first token."""
        return None

    def advance(self, state: Any, token: int) -> Any:
        """A new state: that after one more token."""
        return state

    def advance_all(self, states: list[Any], tokens: list[int]) -> list[Any]:
        """`advance` for many rows, which is how the engine asks. Override it if they can share the work."""
        return list(map(self.advance, states, tokens))

    def __call__(self, states: list[Any], scores: Tensor) -> Tensor:
        """`scores` [rows, vocab] processed, given each row's state. The rows may be those of many requests."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(states, scores)")
