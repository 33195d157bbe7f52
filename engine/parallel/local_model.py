"""From a model that transformers has sharded to a copy with this rank's own tensors, which the engine can run."""

import re
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.utils.hooks import RemovableHandle

from decodelab.engine.models import fingerprint, support
from decodelab.engine.models.hooks import hooked_modules
from decodelab.engine.models.patches import Code
from decodelab.engine.models.shallow_copy import shallow_copy, without_originals
from decodelab.engine.parallel.calls import is_within_a_call
from decodelab.engine.parallel.layers import ByInputs, ByOutputs, ByTokens, Span, Split, SplitEmbedding, SplitLinear
from decodelab.engine.parallel.mirror import Address, Mirror


class _Style(NamedTuple):
    split: type[Split]
    axis: int  # of the weight
    is_whole: bool


# By transformers' names.
_STYLES = {
    "colwise": _Style(ByOutputs, 0, is_whole=False),
    "colwise_gather_output": _Style(ByOutputs, 0, is_whole=True),
    "colwise_rep": _Style(ByOutputs, 0, is_whole=True),
    "rowwise": _Style(ByInputs, 1, is_whole=False),
    "rowwise_split_input": _Style(ByInputs, 1, is_whole=True),
    "rowwise_rep": _Style(ByInputs, 1, is_whole=True),
    "embedding_rowwise": _Style(ByTokens, 0, is_whole=True),
}
_ONLY_FOR_GRADIENTS = {"replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj"}


def local_model(model: Any, mirror: Mirror, address: Address) -> Any:
    """Its weights are views of the `model`'s shards."""
    support.check_shardable(model.config, model.tp_plan, mirror.ranks.size)
    local = without_originals(shallow_copy(model))
    for path, module in local.named_modules():
        name = model.tp_plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", path))
        if name not in (None, *_STYLES, *_ONLY_FOR_GRADIENTS):
            raise support.unshardable(f"its plan splits {path} in the style {name!r}")
        if _is_transformers_wrapper(vars(module).get("forward")):
            del module.forward
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _refuse_within_a_call]:
            del module._forward_pre_hooks[key]
        if name in _STYLES:
            _split(module, path, _STYLES[name], mirror).join(mirror, (*address, path), model.device)
    if left := [name for name, weight in local.named_parameters() if isinstance(weight, DTensor)]:
        raise support.unshardable(f"{left[0]} is sharded, but not by its tensor-parallel plan")
    own_code = [f"a hook on {path or 'the model'}" for path in hooked_modules(local)]
    if own_code := own_code + [one.name for one in fingerprint.custom_code(local, Code(local))]:
        kernels = any("_kernel_repo" in vars(module) for module in local.modules())
        remedy = ". Load it with use_kernels=False, to leave out the Hub's kernels" if kernels else ""
        raise support.unshardable(f"it has {own_code[0]}, which would see only one rank's share of a pass{remedy}")
    return local


def guard_against_lone_calls(model: Any) -> list[RemovableHandle]:
    """A callback that ran the sharded `model` itself would wait for the other ranks for ever."""
    sharded = (part for part in model.modules() if any(isinstance(one, DTensor) for one in part._parameters.values()))
    return [part.register_forward_pre_hook(_refuse_within_a_call) for part in sharded]


def _refuse_within_a_call(*_: object) -> None:
    if is_within_a_call():
        raise RuntimeError("only rank 0 runs this code, so it cannot call the sharded model; call the engine instead")


def _split(module: Any, path: str, style: _Style, mirror: Mirror) -> Split:
    """Turn the copy `module` into the layer for its share."""
    embeds, weight, ranks = style.split is ByTokens, getattr(module, "weight", None), mirror.ranks
    if not (isinstance(module, nn.Embedding) if embeds else type(module) is nn.Linear):
        raise support.unshardable(f"{path} is no plain layer, but a {type(module).__module__}.{type(module).__name__}")
    across_all = isinstance(weight, DTensor) and weight.device_mesh.mesh.tolist() == list(range(ranks.size))
    if not (isinstance(weight, DTensor) and across_all and weight.placements == (Shard(style.axis),)):
        raise support.unshardable(f"{path} is not split over all {ranks.size} ranks as its tensor-parallel plan says")
    for name, tensor in module._parameters.items():
        if isinstance(tensor, DTensor):
            module._parameters[name] = nn.Parameter(tensor.to_local().detach(), requires_grad=False)
    whole = weight.shape[style.axis]
    span = Span(ranks.rank * -(-whole // ranks.size), module.weight.shape[style.axis], whole)
    if not span.length:
        raise support.unshardable(f"{path} is too small to give rank {ranks.rank} a share")
    module.split = style.split(without_originals(shallow_copy(module)), span, style.is_whole)
    module.__class__ = SplitEmbedding if embeds else SplitLinear
    return module.split


def _is_transformers_wrapper(forward: object) -> bool:
    return getattr(forward, "__globals__", {}).get("__name__", "").startswith("transformers.distributed.")
