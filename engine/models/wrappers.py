"""Seeing through what Accelerate, `torch.compile` and data parallelism put around a model and its modules.

They move inputs, cast or compile. The engine needs none of that: it runs the weights as and where they are.
"""

import functools
import inspect
from types import MethodType
from typing import Any

from torch import nn
from torch._dynamo import OptimizedModule

_WRAPPING_MODULES = (OptimizedModule, nn.DataParallel, nn.parallel.DistributedDataParallel)
_WRAPPING_CODE = ("accelerate.", "torch.amp.", "torch._dynamo.")
ENGINE = "_decodelab_engine"  # the attribute in which the drop-in keeps a model's engine
# Each of these is bound to the module that it was put on.
_BOUND = frozenset({"forward", "_old_forward", "_original_forward", "_compiled_call_impl", ENGINE})


def inner(module: Any) -> Any:
    """The module inside any wrapping modules. One that has hooks is more than a wrapper, and stays."""
    while isinstance(module, _WRAPPING_MODULES):
        if module._forward_hooks or module._forward_pre_hooks:
            break
        (module,) = module.children()
    return module


def own_state(module: nn.Module) -> dict[str, Any]:
    """`vars(module)` without the wrappers around its forward method. It has a "forward" only if that is patched."""
    state = vars(module)
    if _BOUND.isdisjoint(state):
        return state
    if "forward" in state:
        removable = all(map(_only_moves_inputs, _accelerate_hooks(module)))
        forward = _peeled(state["forward"]) if removable else state["forward"]
        bound = isinstance(forward, MethodType) and vars(forward.__self__) is state
        if not (bound and _undecorated(forward.__func__) is _undecorated(module.__class__.forward)):
            return state | {"forward": forward, "_compiled_call_impl": None}
    return {name: value for name, value in state.items() if name not in _BOUND}


def is_offloaded(module: nn.Module) -> bool:
    """Whether Accelerate brings its weights in only for a forward pass."""
    return any(
        getattr(hook, "offload", False) or type(hook).__name__ == "CpuOffload" for hook in _accelerate_hooks(module)
    )


def _accelerate_hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def _only_moves_inputs(hook: Any) -> bool:
    return (type(hook).__module__, type(hook).__name__) == ("accelerate.hooks", "AlignDevicesHook")


def _peeled(forward: Any) -> Any:
    if isinstance(forward, MethodType):
        return MethodType(_peeled(forward.__func__), forward.__self__)
    wraps = _home(forward).startswith(_WRAPPING_CODE) and hasattr(forward, "__wrapped__")
    return _peeled(forward.__wrapped__) if wraps else forward


def _undecorated(forward: Any) -> Any:
    """Accelerate's `unwrap_model` also strips transformers' decorators, which only shape the output."""
    return inspect.unwrap(forward, stop=lambda outer: not _home(outer).startswith("transformers.utils."))


def _home(function: Any) -> str:
    """A wrapper copies its function's `__module__`, so only its globals tell whose it is."""
    code = function.func if isinstance(function, functools.partial) else function
    return code.__globals__.get("__name__", "") if hasattr(code, "__globals__") else type(code).__module__
