"""Computing in float32 with weights that stay in half precision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_HALF = (torch.bfloat16, torch.float16)
_aten = torch.ops.aten
_LOOKUPS = (_aten.embedding, _aten.index, _aten.index_select)  # their results are much smaller than their tables
_CASTS = (_aten.to, _aten.type_as)  # they count as views, since they may return their input


class Widened(TorchDispatchMode):
    """Within this, each operator gets float32 in place of half precision, so only one weight is widened at a time."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        operator, kwargs = func.overloadpacket, kwargs or {}
        if operator in _LOOKUPS:
            return _wide(func(*args, **kwargs))
        if func.is_view and operator not in _CASTS:
            return func(*args, **kwargs)
        kept = int(func._schema.is_mutable and "out" not in kwargs)  # an edit in place must reach the tensor itself
        return func(*args[:kept], *tree_map(_wide, args[kept:]), **tree_map(_wide, kwargs))


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value
