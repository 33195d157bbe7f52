"""Noticing that a model has changed: its structure, which is quick to read, and a fingerprint of its weights."""

import hashlib
import json
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from decodelab.engine.fusion import quantised
from decodelab.engine.models import hooks, wrappers
from decodelab.engine.models.patches import STOCK, Code
from decodelab.kernels.backend import Backend

_PLAIN = {int, float, bool, str}
_PLAIN_TENSORS = {Tensor, nn.Parameter}
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
# These say where a config came from or how to call the model, and change no key.
_INCIDENTAL = {"transformers_version", "architectures", "dtype", "use_cache", "return_dict"}
_TRAINING_ONLY = {"p", "dropout", "attention_dropout", "activation_dropout", "layerdrop"}
_LARGEST_SETTING = 1024  # entries; a larger buffer is a mask or a table of positions


def structure(model: Any, code: Code) -> list[object]:
    """All that the copy and its graphs depend on: the config, the modules' settings, and their tensors' places."""
    parts: list[object] = [repr([item for item in vars(model.config).items() if not item[0].startswith("_")])]
    parts.append(_has_global_hooks())
    for module, state in _modules(model):
        settings = [value for name, value in state.items() if type(value) in _PLAIN and name != "training"]
        functions = [state[name] for name in code.attributes.intersection(state) if callable(state[name])]
        parts.append((id(module), module.__class__, settings, functions, hooks.kinds(state), _adapter_state(module)))
        for tensor in _tensors(state):
            place = tensor.data_ptr() if type(tensor) in _PLAIN_TENSORS else _places(tensor, state)
            parts.append((type(tensor), place, tensor.dtype, tensor.shape))
    return parts


def _places(weight: Tensor, state: dict[str, Any]) -> object:
    if not type(weight).__module__.startswith(quantised.LIBRARIES):
        return id(weight)  # it may have no memory
    tensors, settings = quantised.contents(weight, state)
    return [tensor.data_ptr() for tensor in tensors], settings


def architecture(model: Any, code: Code, with_settings: bool) -> Hashable:
    """What a trial's verdict depends on. It is equal for two models that differ only in their weights and hooks."""
    parts: list[Hashable] = [model.config.to_json_string(use_diff=False), model.device.type, *sorted(code.patches)]
    for module, state in _modules(model):
        settings = [state[name] for name in sorted(code.attributes.intersection(state)) if type(state[name]) in _PLAIN]
        tensors = [(type(tensor), tensor.dtype, tensor.shape) for tensor in _tensors(state)]
        parts.append((module.__class__, _adapter_state(module), *tensors, *(settings if with_settings else ())))
    return tuple(parts)


class Custom(NamedTuple):
    """Something besides a module's hooks that may run any code."""

    name: str
    module: nn.Module | None  # None if it may be anywhere


def custom_code(model: Any, code: Code, known: tuple[str, ...] = ()) -> list[Custom]:
    """Modules and tensors from the `known` packages do not count."""
    modules = dict(model.named_modules())
    found = [Custom(f"a patch ({name})", modules.get(code.instances.get(name))) for name in code.patches]
    if _has_global_hooks():
        found.append(Custom("a global forward hook", None))
    for module, state in _modules(model):
        name = module.__class__.__name__
        kinds = {type(tensor) for tensor in _tensors(state)} - _PLAIN_TENSORS
        if not module.__class__.__module__.startswith((*STOCK, *known)):
            found.append(Custom(f"a custom module ({name})", module))
        elif isinstance(state.get("weight"), Tensor) and any(hooks.kinds(state)):
            found.append(Custom(f"a weight that a hook computes (in a {name})", module))
        elif not all(kind.__module__.startswith((*quantised.LIBRARIES, *known)) for kind in kinds):
            found.append(Custom(f"a custom kind of tensor (in a {name})", module))
    return found


def settings(model: Any, code: Code) -> dict[str, list[float]]:
    """The numbers that a forward pass reads and no checkpoint holds, such as scales and rotary frequencies.

    They vary with the library and, in their last bits, with the machine, so they are no part of the fingerprint.
    """
    found = {}
    for path, module in model.named_modules():
        for name in code.attributes - _TRAINING_ONLY:
            if type(value := vars(module).get(name)) in (int, float):
                found[f"{path}.{name}"] = [float(value)]
        for name in module._non_persistent_buffers_set & code.attributes:
            if (buffer := module._buffers.get(name)) is not None and buffer.numel() <= _LARGEST_SETTING:
                found[f"{path}.{name}"] = buffer.flatten().tolist()
    return found


def _modules(model: Any) -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    """Each with its attributes. This is quicker than `model.modules()`, which names each one."""
    modules = [model]
    for module in modules:
        state = wrappers.own_state(module)
        modules += [wrappers.inner(child) for child in state["_modules"].values() if child is not None]
        yield module, state


def _tensors(state: dict[str, Any]) -> list[Tensor]:
    return [tensor for tensor in (*state["_parameters"].values(), *state["_buffers"].values()) if tensor is not None]


def _has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def _adapter_state(module: nn.Module) -> str:
    return repr([getattr(module, name, None) for name in _ADAPTER_STATE]) if "_disable_adapters" in vars(module) else ""


class Fingerprint:
    """Of a model's config, adapters and weights; the same in every process and on every device.

    The weights are read at every use, since a tensor's version counter misses fused AdamW and edits through `.data`.
    Cache exports store the result, so the recipe must not change.
    """

    def __init__(self, model: Any, backend: Backend) -> None:
        self._tensors, self._derived, self._backend = list[Tensor](), list[Tensor](), backend
        saved = []  # not by `state_dict`, for which bitsandbytes may repack its weights
        for name, tensor in sorted([*model.named_parameters(), *model.named_buffers()]):
            path, _, own_name = name.rpartition(".")
            tensors, settings = quantised.contents(tensor, state := vars(model.get_submodule(path)))
            if own_name in state["_non_persistent_buffers_set"]:
                self._derived += tensors
            else:
                self._tensors += tensors
                saved.append([name, str(tensor.dtype), list(tensor.shape), *filter(None, [settings])])
        described = [
            dict(_chosen(model.config.to_dict(), type(model.config)().to_dict())),
            saved,
            sorted({str(tensor.dtype) for tensor in self._derived if tensor.is_floating_point()}),
            list(filter(None, map(_adapter_state, model.modules()))),
        ]
        self._settings = json.dumps(described, sort_keys=True, default=str).encode()
        self._latest = b"", b""  # a checksum, and its fingerprint

    def start(self) -> list[Tensor]:
        """The checksums, which a GPU goes on to compute while the host does other work."""
        return [self._backend.checksum(tensors) for tensors in (self._tensors, self._derived) if tensors]

    def __call__(self, started: list[Tensor] | None = None) -> tuple[bytes, bytes]:
        """The fingerprint, and a checksum of the buffers that no checkpoint holds, such as rotary frequencies.

        Those vary with the library and the machine, so they stay apart.
        """
        weights, *derived = (total.cpu().numpy().tobytes() for total in started or self.start())
        if weights != self._latest[0]:
            self._latest = weights, hashlib.sha256(self._settings + weights).digest()[:16]
        return self._latest[1], b"".join(derived)


def _chosen(config: dict[str, Any], defaults: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Only what differs from the class's defaults, so that a field which transformers adds changes nothing."""
    for name, value in config.items():
        if name not in _INCIDENTAL and not str(name).startswith("_") and value != defaults.get(name):
            yield str(name), dict(_chosen(value, defaults.get(name) or {})) if isinstance(value, dict) else value
