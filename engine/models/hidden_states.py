"""Reading a model's hidden states on their way through it, numbered as in HF's `hidden_states`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


def decoder_layers(module: Any) -> nn.ModuleList:
    return next(part for part in _decoder(module).modules() if isinstance(part, nn.ModuleList))


def embedding_module(module: Any) -> nn.Module:
    """That of the decoder's tokens."""
    return (module.get_decoder() if module.config.is_encoder_decoder else module).get_input_embeddings()


def _decoder(module: Any) -> nn.Module:
    """ModernBERT's decoder gives that name to its head."""
    found = module.get_decoder()
    return module.base_model if found is module.get_output_embeddings() else found


@contextmanager
def tapped(module: Any, out: Tensor | None, last: Tensor | None = None) -> Iterator[None]:
    """A pass of the copy `module` then leaves its last tokens' states in `out` [tokens, layers + 1, hidden].

    With `last` [1], those are the tokens at that position in each row of the batch.
    """
    if out is None:
        yield
        return

    is_even = _evenness(out.shape[-1])

    def keep(layer: int, states: Tensor) -> None:
        if not is_even(layer, states):
            raise ValueError(
                f"Bounds.reads_hidden: the hidden states of {type(module).__name__} differ in size, or are not one "
                "for each layer"
            )
        out[:, layer] = states.flatten(0, -2)[-len(out) :] if last is None else states.index_select(1, last)[:, 0]

    with _taps(module, keep):
        yield


@contextmanager
def watched(module: Any) -> Iterator[list[bool]]:
    """A pass of the copy `module` then tells, for each of its hidden states, whether `tapped` could keep it."""
    is_even, found = _evenness(width(module)), []
    with _taps(module, lambda layer, states: found.append(is_even(layer, states))):
        yield found


def width(module: Any) -> int:
    """Of the states that the head takes."""
    head = module.get_output_embeddings()
    return getattr(head, "in_features", None) or head.weight.shape[1]  # a quantised weight may be packed


def _evenness(size: int) -> Callable[[int, Tensor], bool]:
    """For one pass. OPT may project the states at its ends, Gemma 3n has several for a token, and HRM loops."""
    seen = set[int]()

    def is_even(layer: int, states: Tensor) -> bool:
        is_new = layer not in seen
        seen.add(layer)
        return is_new and states.shape[2:] == (size,)

    return is_even


@contextmanager
def _taps(module: Any, keep: Callable[[int, Tensor], None]) -> Iterator[None]:
    def before(layer: int, _: nn.Module, args: tuple, kwargs: dict) -> None:
        keep(layer, args[0] if args else kwargs["hidden_states"])

    with ExitStack() as hooks:
        for index, layer in enumerate(decoder_layers(module)):
            hooks.enter_context(layer.register_forward_pre_hook(partial(before, index), with_kwargs=True))
        hooks.enter_context(_decoder(module).register_forward_hook(lambda _, __, output: keep(-1, output[0])))
        yield
