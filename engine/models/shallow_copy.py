"""A second set of module objects around a model's own tensors, which the engine may change as it likes."""

import copy
import functools
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from decodelab.engine.architectures.recurrent import is_recurrent
from decodelab.engine.models import wrappers

_ORIGINAL = "_decodelab_original"
_SEEN = "_decodelab_seen"  # the original's settings, as the copy last took them
_RECORDS = "_output_capturing_hooks_installed"  # HF's note on hooks of its own, which belongs with their tables
_OWN = {*vars(nn.Module()), "config", "max_seq_len_cached", _RECORDS}  # what a copy has for itself
_HOOK_TABLES = [name for name in vars(nn.Module()) if name.startswith("_forward_")]
_lending = threading.RLock()


def shallow_copy(model: Any, attention: str | None = None) -> Any:
    """In evaluation mode, with configs of its own, and with another implementation of `attention` if one is given."""
    configs: dict[int, Any] = {}

    def own(config: Any) -> Any:
        if id(config) not in configs:
            mine = configs[id(config)] = copy.copy(config)
            for name in mine.sub_configs:
                if getattr(mine, name, None) is not None:
                    setattr(mine, name, own(getattr(config, name)))
            mine._attn_implementation_internal = attention or config._attn_implementation
            mine.output_hidden_states = mine.output_attentions = mine.output_router_logits = False
        return configs[id(config)]

    def copied(module: Any) -> Any:
        module = wrappers.inner(module)
        result = object.__new__(module.__class__)
        state = vars(result)
        state.update(wrappers.own_state(module), training=False)
        state.update(_buffers=dict(module._buffers), _parameters=dict(module._parameters))
        state.setdefault(_ORIGINAL, module)
        state.setdefault(_SEEN, _settings(module))
        state["_modules"] = {name: None if child is None else copied(child) for name, child in module._modules.items()}
        state.update({name: state[name].copy() for name in _HOOK_TABLES})
        if hasattr(state.get("config"), "sub_configs"):
            state["config"] = own(state["config"])
        return result

    with at_rest():
        return copied(model)


def without_originals(copy: Any) -> Any:
    """Make `copy` a model of its own, which no longer follows the modules that it was copied from."""
    for part in copy.modules():
        del vars(part)[_ORIGINAL], vars(part)[_SEEN]
    return copy


def refresh(*copies: Any) -> set[str]:
    """Give each of these modules the attributes that have since been set on its original. Returns their names."""
    names = set[str]()
    with at_rest():
        for part in copies:
            if _ORIGINAL not in vars(original := original_of(part)) and original is not part:  # nor is it on loan
                seen, now = vars(part)[_SEEN], _settings(original)
                changed = {name: value for name, value in now.items() if seen.get(name, seen) is not value}
                vars(part).update(changed | {_SEEN: now})
                names.update(changed)
    return names


def in_place(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the copy `module` through the objects that it was copied from, which have its attributes meanwhile.

    The caller's code may tell the layers apart by identity, call a method that is bound to the caller's own module,
    or leave something on a module.
    """
    with _lending, ExitStack() as loans:
        refresh(*(parts := list(module.modules())))
        for part in parts:
            if (original := original_of(part)) is not part:
                children = {name: original_of(child) for name, child in part._modules.items()}
                lent = vars(part) | {"_modules": children}
                loans.callback(_end_loan, original, vars(original), part, lent)
                original.__dict__ = lent
                if is_recurrent(part):  # its copy has a class of its own
                    loans.callback(setattr, original, "__class__", type(original))
                    original.__class__ = type(part)
        return original_of(module)(*args, **kwargs)


def caller(module: Any, callers_code: Sequence[object]) -> Any:
    """What runs the copy `module`. The caller's own code needs the caller's own modules."""
    return functools.partial(in_place, module) if callers_code else module


def at_rest() -> threading.RLock:
    """While this is held, no other thread has lent attributes to any model."""
    return _lending


def original_of(module: Any) -> Any:
    """The caller's module that `module` is a copy of; else itself."""
    return None if module is None else vars(module).get(_ORIGINAL, module)


def _settings(module: Any) -> dict[str, Any]:
    return {name: value for name, value in wrappers.own_state(module).items() if name not in _OWN}


def _end_loan(original: Any, state: dict[str, Any], part: Any, lent: dict[str, Any]) -> None:
    """What the pass has left on its module stays. A rotary embedding's length belongs with the copy's buffers."""
    original.__dict__ = state
    own, kept_apart = vars(part), ("_modules", "max_seq_len_cached")
    left = {name: value for name, value in lent.items() if name not in kept_apart and own.get(name, lent) is not value}
    with torch.inference_mode(False):  # or the model could not be trained with them
        left |= {
            name: value.clone() for name, value in left.items() if isinstance(value, Tensor) and value.is_inference()
        }
    state.update({name: value for name, value in left.items() if name != _RECORDS})
    own.update(left | {_SEEN: own[_SEEN] | left})
