"""Finding the functions that a model's forward pass runs, and which of them are no longer the libraries' own.

A patch may be older than this package's import, so there is no earlier state to compare with. A function is judged by
the file that its code comes from instead. Which functions run is read from the bytecode: the globals and the attributes
of `self` that each one names.
"""

import dis
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from transformers import cache_utils
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from decodelab.engine.architectures.recurrent import SEAMS
from decodelab.engine.models.wrappers import inner, own_state

# The homes of the modules that the engine knows.
STOCK = ("torch.nn.modules.", "transformers.", "peft.tuners.lora.", "bitsandbytes.nn.", "decodelab.engine.parallel.")
_COMPUTING = ("torch.nn.modules.", "transformers.", "peft.tuners.", "bitsandbytes.nn.")
_LIBRARIES = {"torch", "transformers", "peft", "bitsandbytes", "kernels", "huggingface_hub", "typing_extensions"}
_LIBRARIES |= {"fla", "mamba_ssm", "causal_conv1d"}  # recurrent layers call these, where they are installed
_STANDARD = sys.stdlib_module_names - {"unittest"}  # a mock is a patch
_EAGER = ("eager_attention_forward", "_upcast_and_reordered_attn")
_CACHES = (cache_utils.DynamicCache, cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class Code:
    """The code of one model, as it stood when this was made. Each list names what was patched."""

    def __init__(self, model: Any) -> None:
        self.patches: list[str] = []  # the engine runs these
        self.instances: dict[str, str] = {}  # the module's path, for each of those that is on one module alone
        self.attention_patches: list[str] = []  # paged attention, or the pool of states, takes their place
        self.cache_patches: list[str] = []  # no backend fills a cache as HF's `generate` does
        self.attributes = {"forward"}  # that the modules' methods read from `self`
        self._found: dict[tuple[Any, str], Any] = {}  # by a class, a Python module or a function, and a name in it
        self._entered: set[tuple[Any, ...]] = set()

        modules = {path: module for path, module in model.named_modules() if inner(module) is module}
        configs = {id(config): config for module in modules.values() if (config := vars(module).get("config"))}
        self._configs = [config for config in configs.values() if hasattr(config, "_attn_implementation")]
        self._modules = [weakref.ref(module) for module in modules.values()]
        self._registered, self._own_forwards = self._in_registries(), self._on_instances()
        self._eager = any(config._attn_implementation not in ALL_ATTENTION_FUNCTIONS for config in self._configs)

        indexers = {module.__class__ for name, module in modules.items() if name.endswith(".indexer")}
        for kind in {module.__class__ for module in modules.values()}:
            for name in ("__call__", "_call_impl", "forward"):
                replaced = kind in indexers and name == "forward"
                self._follow_method(kind, name, self.attention_patches if replaced else self.patches)
        for (registry, name), function in self._registered.items():
            patches = self.patches if registry == "experts" else self.attention_patches
            if not is_shipped(function):
                patches.append(f"the {registry} function {name!r}")
            elif name in ("eager", "sdpa"):  # the others call into packages of kernels
                self._enter(function, None, patches)
        for kind in _CACHES:
            self._follow(kind, "update", None, self.cache_patches, enter=False)
        for path, module in modules.items():
            self._follow_instance(path or module.__class__.__name__, module)
        (self._owners, self._names), self._values = zip(*self._found, strict=True), list(self._found.values())

    def unchanged(self) -> bool:
        """Quick enough to ask at every step."""
        same = list(map(getattr, self._owners, self._names, repeat(None))) == self._values
        return same and self._registered == self._in_registries() and self._own_forwards == self._on_instances()

    def _on_instances(self) -> list[int | None]:
        """Identities alone: a wrapper is bound to its module, and would keep that alive."""
        states = map(getattr, map(operator.call, self._modules), repeat("__dict__"), repeat({}))
        return [id(state["forward"]) if "forward" in state else None for state in states]

    def _in_registries(self) -> dict[tuple[str, str], Any]:
        found = {}
        for config in self._configs:
            for label, registry, name in (
                ("attention", ALL_ATTENTION_FUNCTIONS, config._attn_implementation),
                ("mask", ALL_MASK_ATTENTION_FUNCTIONS, config._attn_implementation),
                ("experts", ALL_EXPERTS_FUNCTIONS, getattr(config, "_experts_implementation", None)),
            ):
                if name in registry:
                    found[label, str(name)] = registry[name]
        return found

    def _follow_instance(self, path: str, module: nn.Module) -> None:
        state = own_state(module)
        for name in sorted(self.attributes & state.keys()):
            value = state[name]
            shadows = inspect.isroutine(getattr(module.__class__, name, None))
            on_a_module = isinstance(value, MethodType) and isinstance(value.__self__, nn.Module)
            if callable(value) and (shadows or on_a_module or not is_shipped(value)):
                replaced = self._is_replaced(name) or path.endswith(".indexer")
                (self.attention_patches if replaced else self.patches).append(f"{path}.{name}")
                self.instances[f"{path}.{name}"] = path

    def _follow_method(self, kind: type, name: str, patches: list[str]) -> None:
        self.attributes.add(name)
        if callable(method := getattr(kind, name, None)):
            self._found[kind, name] = method
        for base in kind.__mro__:  # `super()` may reach any of them
            if name in vars(base):
                self._follow(base, name, kind, patches, enter=base is not nn.Module)

    def _follow(self, owner: Any, name: str, kind: type | None, patches: list[str], enter: bool) -> None:
        """Note the function `name` of a class or a Python module. If it is a method, `kind` is the class of `self`."""
        value = getattr(owner, name)
        if not callable(value) or isinstance(value, type) or (name in _EAGER and not self._eager):
            return
        self._found[owner, name] = value
        patches = self.attention_patches if self._is_replaced(name) else patches
        home = owner.__module__ if isinstance(owner, type) else owner.__name__
        label = f"{owner.__name__}.{name}"
        # What the user's own class or file defines is no patch, unless it stands in for attention.
        if (_package(home) in _LIBRARIES or name in _EAGER) and not is_shipped(value) and label not in patches:
            patches.append(label)
        if enter:
            self._enter(value, kind, patches)

    def _is_replaced(self, name: str) -> bool:
        builds_mask = name.startswith("create_") and name.endswith("_mask")
        return builds_mask or name == "compute_bias" or name in SEAMS or (name in _EAGER and self._eager)

    def _enter(self, value: Any, kind: type | None, patches: list[str]) -> None:
        for function in _parts(value):
            if not isinstance(function, FunctionType) or (function, kind, id(patches)) in self._entered:
                continue
            self._entered.add((function, kind, id(patches)))
            self._found[function, "__code__"] = function.__code__
            home = function.__globals__.get("__name__", "")
            if home not in sys.modules or (_package(home) in _LIBRARIES | _STANDARD and not _computes(home)):
                continue
            for path in _paths(function.__code__):
                if path[0] != "self":
                    self._follow_global(sys.modules[home], path, kind, patches)
                elif kind is not None and len(path) > 1:
                    self._follow_method(kind, path[1], patches)

    def _follow_global(self, file: ModuleType, path: tuple[str, ...], kind: type | None, patches: list[str]) -> None:
        owner = file
        for name in path:
            if name not in vars(owner):
                return
            if not isinstance(value := vars(owner)[name], ModuleType):
                home = getattr(value, "__module__", None) or ""
                return self._follow(owner, name, kind, patches, enter=home == file.__name__ or _computes(home))
            owner = value


def is_shipped(value: Any) -> bool:
    """Whether a callable, with all that it wraps, is the code of the libraries."""
    for part in _parts(value):
        if isinstance(part, FunctionType):
            package = _package(part.__globals__.get("__name__", ""))
            in_place = part.__code__.co_filename == part.__globals__.get("__file__")
            if not (package in _STANDARD or (package in _LIBRARIES and in_place)):
                return False
        elif _package(type(part).__module__) not in _LIBRARIES | _STANDARD:
            return False
    return True


def _package(module: str) -> str:
    return module.partition(".")[0]


def _computes(module: str) -> bool:
    """Whether it holds a model's arithmetic, as opposed to plumbing and torch's primitives."""
    return module.startswith(_COMPUTING) and ".utils" not in module


def _parts(value: Any) -> list[Any]:
    """A callable, and those that it wraps or holds in its closure."""
    parts = [value]
    for part in parts:
        if isinstance(part, MethodType):
            held: list[Any] = [part.__func__]
        elif isinstance(part, functools.partial):
            held = [part.func]
        elif isinstance(part, FunctionType):
            held = [vars(part).get("__wrapped__")]
            for cell in part.__closure__ or ():
                with suppress(ValueError):  # an empty cell
                    held.append(cell.cell_contents)
        else:
            held = [part.forward] if isinstance(part, nn.Module) else []
        for one in held:
            if callable(one) and not isinstance(one, type) and not any(one is known for known in parts):
                parts.append(one)
    return parts


@functools.lru_cache(4096)
def _paths(code: CodeType) -> tuple[tuple[str, ...], ...]:
    """The dotted names that `code` reads, starting from a global or from `self`."""
    nested = [path for constant in code.co_consts if isinstance(constant, CodeType) for path in _paths(constant)]
    return tuple(dict.fromkeys([*_dotted_names(code), *nested]))


def _dotted_names(code: CodeType) -> Iterator[tuple[str, ...]]:
    path: tuple[str, ...] = ()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and path:
            path += (name,)
        elif operation != "EXTENDED_ARG":
            if path:
                yield path
            loads_local = "LOAD_FAST" in operation or operation == "LOAD_DEREF"
            last = name[-1] if loads_local and isinstance(name, tuple) else name  # Python 3.13 loads two at once
            path = (name,) if operation == "LOAD_GLOBAL" else ("self",) if loads_local and last == "self" else ()
