"""The structures that the fused kernels compute, and how to know each in a module's term.

Where queries, keys and values come from one linear layer, they are taken to lie side by side, in that order. A term
does not tell, so that is left to the trial.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from decodelab.engine.architectures.recurrent import is_recurrent
from decodelab.engine.fusion.tracing import COS, INPUT, SIN, Call, Rounded, Term, Trace, Unfit
from decodelab.kernels.experts import Experts
from decodelab.kernels.gate import Activation
from decodelab.kernels.gated_norm import GatedRMSNorm
from decodelab.kernels.norm import RMSNorm

_PAGED = ("argument", "paged")
_GATE = ("argument", "1")
# What a layer passes on to a recurrent block, which does not read it.
_PASSED_ON = {"use_cache", "return_dict", "position_ids", "output_router_logits"}
_WITHOUT_EFFECT = {"dropout", "sliding_window"}  # the mask decides the window
_PLAIN_EXPERTS = {"has_gate": True, "is_concatenated": True, "is_transposed": False, "has_bias": False}
_PLAIN_EXPERTS |= {"has_post_expert_norm": False, "_is_expert_parallel": False}


@dataclass(frozen=True, eq=False)
class Norm:
    norm: RMSNorm


@dataclass(frozen=True, eq=False)
class GatedNorm:
    norm: GatedRMSNorm


@dataclass(frozen=True, eq=False)
class GatedMLP:
    gate: nn.Module
    up: nn.Module  # it may be the gate's layer too
    down: nn.Module
    activation: Activation


@dataclass(frozen=True, eq=False)
class Attention:
    layers: tuple[nn.Module, ...]  # of the queries, keys and values; or one for them all
    norms: tuple[Norm | None, ...]  # of those three, before any rotation
    rotates: bool
    out: nn.Module
    dim: int
    scale: float
    softcap: float | None
    gated: bool  # whether each head's query is followed by a gate for its output


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """A recurrent block as in Qwen3.5."""

    layers: tuple[nn.Module, ...]  # of the queries, keys and values together; of the gate; of the rates; of the decays
    convolution: nn.Module
    log_scale: Tensor  # [heads], as in `delta_gates`
    bias: Tensor
    key_size: int
    norm: GatedNorm
    out: nn.Module


@dataclass(frozen=True, eq=False)
class Sublayer:
    """Adds `scale * after(block(before(x)))` to the residual stream `x`."""

    before: Norm | None
    module: nn.Module  # the block, as it stands in the model
    block: Attention | GatedMLP | DeltaRule | Callable[..., Tensor]
    after: Norm | None
    scale: float


@dataclass(frozen=True, eq=False)
class Layer:
    sublayers: tuple[Sublayer, ...]


@dataclass(frozen=True, eq=False)
class Router:
    """Returns the experts' logits, and the weights and indices of the likeliest."""

    weight: Tensor  # [experts, hidden]
    choices: int
    normalise: bool
    dtype: torch.dtype  # of the weights


@dataclass(frozen=True, eq=False)
class Mixture:
    experts: Experts
    module: nn.Module  # which serves passes of many tokens


Structure = Norm | GatedNorm | GatedMLP | Attention | DeltaRule | Layer | Router | Mixture


def leaf(module: nn.Module, structure: Structure | None) -> tuple[str, object]:
    """How a module that has been judged stands in its parent's term."""
    if isinstance(structure, Norm):
        return "norm", structure
    if isinstance(structure, GatedNorm):
        return "gated norm", structure
    if isinstance(structure, Attention):
        return "attention", (module, structure)
    if is_recurrent(module):
        return "recurrent", (module, structure or module)
    return "block", (module, structure if isinstance(structure, GatedMLP) else module)


def recognise(module: nn.Module, trace: Trace) -> Structure | None:
    """None if the module only passes tensors between its children, so that there is nothing to fuse."""
    if hasattr(module, "_apply_gate") and hasattr(module, "has_gate"):
        return _mixture(module, trace)
    term = trace.run(module)
    if not trace.computes:
        return None
    found: Structure | None = _gated_mlp(term) or _attention(term, module) or _router(term, module, trace.call)
    found = found or _delta_rule(term, module)
    if not (found or trace.rearranges):  # a norm over parts of a row would differ too little for a trial to tell
        found = _norm(term, module, trace.call) or _gated_norm(term, module, trace.call) or _layer(term)
    if found is None:
        raise Unfit("no fused kernel has its structure")
    return found


def _norm(term: Term, module: nn.Module, call: Call) -> Norm | None:
    weight, offset, normed = None, 0.0, term
    match term:
        case ("mul", normed, ("parameter", name)) | ("mul", ("add", ("number", _), ("parameter", name)), normed):
            weight = getattr(module, name).detach()
            offset = 0.0 if normed is term[1] else term[1][1][1]
    match normed:
        case ("mul", x, ("rsqrt", ("add", ("mean", ("pow", y, 2)), ("number", eps)))) if x == y == INPUT:
            size = call.input.shape[-1:]
            weight = call.input.new_ones(size) if weight is None else weight
            if weight.shape == size and weight.is_contiguous():
                return Norm(RMSNorm(weight, eps, offset, rounds_first=isinstance(normed, Rounded)))
    return None


def _gated_norm(term: Term, module: nn.Module, call: Call) -> GatedNorm | None:
    """The gate is its second argument."""
    match term:
        case ("mul", normed, ("silu", gate)) if gate == _GATE:
            if (found := _norm(normed, module, call)) and not found.norm.offset:
                return GatedNorm(GatedRMSNorm(found.norm.weight, found.norm.eps))
    return None


def _delta_rule(term: Term, module: Any) -> DeltaRule | None:
    match term:
        case ("linear", out, ("gated norm", norm, ("delta_rule", query, key, value, decay, rate, paged), gate)):
            in_order = [getattr(part, "place", None) for part in (query, key, value)] == [0, 1, 2]
            if not (in_order and query == key == value and paged == _PAGED and hasattr(module, "head_k_dim")):
                return None
        case _:
            return None
    match query, rate, decay:
        case (
            ("convolve", convolution, mixed, "silu", _),
            ("sigmoid", b),
            ("mul", ("neg", ("exp", ("parameter", log_scale))), ("softplus", ("add", a, ("parameter", bias)))),
        ):
            layers = tuple(part[1] for part in (mixed, gate, b, a) if part[0] == "linear" and part[2:] == (INPUT,))
            weights = (getattr(module, name).detach() for name in (log_scale, bias))
            if len(set(layers)) == 4:
                return DeltaRule(layers, convolution, next(weights), next(weights), module.head_k_dim, norm, out)
    return None


def _gating(term: Term) -> tuple[Activation, Term, Term] | None:
    """The activation, the gate and what it multiplies."""
    match term:
        case ("mul", ("gelu_tanh" as activation, gate), up) | ("mul", up, ("silu" as activation, gate)):
            # Near zero an activation is linear, so a trial might not tell a gate from the other half of its layer.
            in_order = [getattr(half, "place", None) for half in (gate, up)] == [0, 1]
            if gate != up or in_order:
                return activation, gate, up
    return None


def _gated_mlp(term: Term) -> GatedMLP | None:
    match term:
        case ("linear", down, inner):
            match _gating(inner):
                case (activation, ("linear", gate, x), ("linear", up, y)) if x == y == INPUT:
                    return GatedMLP(gate, up, down, activation)
    return None


def _attention(term: Term, module: nn.Module) -> Attention | None:
    match term:
        case (("linear", out, ("attend", query, key, value, options)), None):
            gate = None
        case (("linear", out, ("mul", ("attend", query, key, value, options), ("sigmoid", gate))), None):
            pass
        case _:
            return None
    if unknown := options.keys() - {"scaling", "softcap"} - _WITHOUT_EFFECT:
        raise Unfit(f"its attention takes {min(unknown)}")
    scale, softcap, dim = options.get("scaling"), options.get("softcap"), getattr(module, "head_dim", None)
    if getattr(module, "tempered_by_position", False):  # see architectures/positions.py
        raise Unfit("it scales its queries by their positions")
    if not (isinstance(scale, float | int) and isinstance(softcap, float | int | None) and dim):
        return None

    turned = _before_rotation(query), _before_rotation(key)
    rotates = None not in turned
    layers, norms = [], []
    for heads in (*(turned if rotates else (query, key)), value):
        match heads:
            case ("norm", norm, ("linear", layer, x)) if x == INPUT:
                norms.append(norm)
            case ("linear", layer, x) if x == INPUT:
                norms.append(None)
            case _:
                return None
        layers.append(layer)
    if len(distinct := tuple(dict.fromkeys(layers))) == 2:
        return None
    if gate and (len(distinct) == 1 or gate != ("linear", layers[0], INPUT) or getattr(gate, "place", None) != 1):
        return None
    return Attention(distinct, tuple(norms), rotates, out, dim, scale, softcap, gated=bool(gate))


def _before_rotation(term: Term) -> Term | None:
    """What `term` is the rotary embedding of, by halves. The end of each head may be left as it is."""
    match term:
        case ("cat", turned, rest):
            return rest if _before_rotation(turned) == rest else None
        case ("add", first, second):
            for straight, crossed in ((first, second), (second, first)):
                x = straight[-1]
                if straight == ("mul", COS, x) and crossed == ("mul", ("cat", ("neg", x), x), SIN):
                    return x
    return None


def _layer(term: Term) -> Layer | None:
    sublayers: list[Sublayer] = []
    while term != INPUT:
        match term:
            case ("add", stream, branch) if sublayer := _sublayer(branch, stream):
                pass
            case ("add", branch, stream) if sublayer := _sublayer(branch, stream):
                pass
            case _:
                return None
        sublayers.insert(0, sublayer)
        term = stream
    mixes_tokens = any(isinstance(one.block, Attention) or is_recurrent(one.module) for one in sublayers)
    return Layer(tuple(sublayers)) if mixes_tokens else None


def _sublayer(branch: Term, stream: Term) -> Sublayer | None:
    scale, after = 1.0, None
    match branch:
        case ("mul", scaled, ("number", number)):
            branch, scale = scaled, number
    match branch:
        case ("norm", norm, result):
            branch, after = result, norm
    match branch:
        case ("block", (module, block), x):
            pass
        case ("recurrent", (module, block), x, *named):
            read = [pair for pair in named if pair is None or (pair[0] not in _PASSED_ON and pair[1:] != (None,))]
            if read != [("paged", _PAGED)]:
                return None
        case ("item", ("attention", (module, block), x, rotary, paged), 0) if paged == _PAGED:
            if block.rotates and rotary != (COS, SIN):
                return None
        case _:
            return None
    match x:
        case ("norm", before, normed) if normed == stream:
            return Sublayer(before, module, block, after, scale)
    return Sublayer(None, module, block, after, scale) if x == stream else None


def _router(term: Term, module: nn.Module, call: Call) -> Router | None:
    match term:
        case (("matmul", x, ("parameter", name)) as logits, weights, ("item", ("topk", _, int(choices)), 1) as chosen):
            top = "topk", ("softmax", logits), choices
            plain = "item", top, 0
            if x == INPUT and chosen == ("item", top, 1) and weights in (plain, ("div", plain, ("sum", plain))):
                return Router(getattr(module, name).detach(), choices, weights != plain, call.output[1].dtype)
    return None


def _mixture(module: Any, trace: Trace) -> Mixture:
    """transformers' own grouped matmuls compute such a module from these declarations and its `_apply_gate` alone."""
    if any(getattr(module, name, None) is not value for name, value in _PLAIN_EXPERTS.items()):
        raise Unfit("its experts have biases, norms or another layout")
    weights, x = (module.gate_up_proj.detach(), module.down_proj.detach()), trace.call.input
    if not all(weight.is_contiguous() and weight.dtype == x.dtype for weight in weights):
        raise Unfit("its experts' weights are not contiguous, or have another dtype")
    trace.call = Call((x,), {}, None)
    match _gating(trace.run(module, "_apply_gate")):
        case (activation, gate, up) if gate == up == INPUT:
            return Mixture(Experts(*weights, activation), module)
    raise Unfit("no fused kernel has its activation")
