"""Reading which keys a token sees from the mask that a model asks for.

transformers composes a mask from a few small functions. Taking them apart tells the rule at every position, which
neither a config nor a trial that is shorter than the window could.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils


class Rule(NamedTuple):
    causal: bool
    window: int | None = None  # a token sees at most so many keys, with its own
    chunked: bool = False  # whether it sees only those in its own chunk of `window` positions


def marked_mask(*, mask_function: Callable, dtype: torch.dtype, device: torch.device, **_: Any) -> Tensor:
    """A mask function for transformers, for a pass of one token. `rule_of` reads the result."""
    mask: Any = torch.zeros((1, 1, 1, 1), dtype=dtype, device=device)
    mask.rule = _rule(mask_function)
    return mask


def rule_of(mask: Tensor | None) -> Rule | None:
    """None if the rule is another, or if the model has made or changed the mask itself."""
    return None if mask is None or mask.any() else getattr(mask, "rule", None)


def _rule(function: Callable) -> Rule | None:
    causal, limits = False, set()
    for term in _terms(function):
        if term is masking_utils.causal_mask_function:
            causal = True
        elif held := _made_by(masking_utils.sliding_window_overlay, term):
            limits.add((held["sliding_window"], False))
        elif held := _made_by(masking_utils.chunked_overlay, term):
            limits.add((held["chunk_size"], True))
        elif term is not masking_utils.bidirectional_mask_function:
            return None
    return Rule(causal, *next(iter(limits), ())) if len(limits) <= 1 else None


def _terms(function: Callable) -> list[Callable]:
    """The functions that must all hold for a key to be seen."""
    if held := _made_by(masking_utils.and_masks, function):
        return [term for part in held["mask_functions"] for term in _terms(part)]
    if held := _made_by(masking_utils.or_masks, function):
        parts = [part for part in held["mask_functions"] if not _is_empty(part)]
        return _terms(parts[0]) if len(parts) == 1 else [function]
    return [function]


def _is_empty(function: Callable) -> bool:
    """Vision-language models let the tokens of one image see each other. Text is in no such block."""
    held = _made_by(getattr(masking_utils, "blockwise_overlay", None), function)
    return bool(held and (held["block_sequence_ids"] < 0).all())


def _made_by(factory: Any, function: Callable) -> dict[str, Any]:
    """The arguments with which `factory` has made `function`. Empty if it has not."""
    made = factory is not None and any(getattr(function, "__code__", ...) is one for one in factory.__code__.co_consts)
    return dict(inspect.getclosurevars(function).nonlocals) if made else {}
