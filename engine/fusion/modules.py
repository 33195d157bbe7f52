"""The modules that compute each structure with the fused kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from decodelab.engine.architectures.recurrent import convolution_of, is_recurrent
from decodelab.engine.fusion.projection import FusionContext, Projection, Replacement
from decodelab.engine.fusion.structures import (
    Attention,
    DeltaRule,
    GatedMLP,
    GatedNorm,
    Layer,
    Mixture,
    Norm,
    Router,
    Structure,
    Sublayer,
)
from decodelab.kernels.experts import MOST_ROWS
from decodelab.kernels.linear import Linear
from decodelab.kernels.norm import RMSNorm
from decodelab.kernels.scan import ScanInputs

_Rotary = tuple[Tensor, Tensor] | None  # the cosine and the sine, each [batch, length, width]


def replacement(structure: Structure, fusion: FusionContext) -> Replacement:
    kinds: dict[type, Any] = {Norm: FusedNorm, GatedMLP: FusedMLP, Attention: FusedAttention, Layer: FusedLayer}
    kinds |= {Router: FusedRouter, Mixture: FusedExperts, GatedNorm: FusedGatedNorm, DeltaRule: FusedDeltaRule}
    return kinds[type(structure)](structure, fusion)


class FusedNorm(Replacement):
    def __init__(self, structure: Norm, fusion: FusionContext) -> None:
        super().__init__()
        self._norm, self._backend = structure.norm, fusion.backend

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self._backend.rms_norm(hidden_states, self._norm)


class FusedGatedNorm(Replacement):
    def __init__(self, structure: GatedNorm, fusion: FusionContext) -> None:
        super().__init__()
        self._norm, self._backend = structure.norm, fusion.backend

    def forward(self, hidden_states: Tensor, gate: Tensor) -> Tensor:
        return self._backend.gated_norm(hidden_states, gate, self._norm)


class FusedMLP(Replacement):
    def __init__(self, structure: GatedMLP, fusion: FusionContext) -> None:
        super().__init__()
        self._fusion, self._activation = fusion, structure.activation
        self._inner = [Projection(layer, fusion) for layer in dict.fromkeys((structure.gate, structure.up))]
        self._adapters = [layer.adapter for layer in self._inner if layer.adapter]
        linears = _linears(self._inner)
        self._linears = _halves(linears[0]) if len(linears) == 1 else linears
        self._down = Projection(structure.down, fusion).project

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.run(hidden_states.flatten(0, -2)).unflatten(0, hidden_states.shape[:-1])

    def run(self, x: Tensor, residual: Tensor | None = None, *_: Any) -> Tensor:
        """`x` is [rows, hidden]. With a `residual` of that shape, the result is added to it in place."""
        backend, packed = self._fusion
        if self._linears and not self._adapters:
            gated = backend.project_gated(x, self._linears[0], self._linears[1], packed, self._activation)
        elif self._linears and len(self._adapters) == 2 and self._activation == "silu":
            results = [backend.project(x, layer, packed) for layer in self._linears]
            gated = backend.adapt_gated(x, results, self._adapters)
        else:
            results = [layer.project(x) for layer in self._inner]
            gate, up = results if len(results) == 2 else results[0].chunk(2, 1)
            gated = backend.gated(gate, up, self._activation)
        return self._down(gated, out=residual, add=residual is not None)


def _linears(layers: Sequence[Projection]) -> list[Linear]:
    """For a kernel that multiplies by them all at once. Empty unless each has one."""
    linears = [layer.linear for layer in layers if layer.linear]
    return linears if len(linears) == len(layers) else []


def _halves(layer: Linear) -> list[Linear]:
    biases = (None, None) if layer.bias is None else layer.bias.chunk(2)
    return [Linear(weight, bias) for weight, bias in zip(layer.weight.chunk(2), biases, strict=True)]


class _ThreeLayers:
    """Projections of one input, in one launch where their weights allow that."""

    def __init__(self, layers: Sequence[Projection], fusion: FusionContext) -> None:
        self._layers, self._fusion, self._linears = layers, fusion, _linears(layers)
        self._adapters = {place: layer.adapter for place, layer in enumerate(layers) if layer.adapter}

    def project(self, x: Tensor) -> Sequence[Tensor]:
        if not self._linears:
            return [layer.project(x) for layer in self._layers]
        (backend, packed), (first, second, third) = self._fusion, self._linears
        projected = backend.project_qkv(x, first, second, third, packed)
        if self._adapters:
            backend.adapt(x, [projected[place] for place in self._adapters], list(self._adapters.values()))
        return projected


class FusedAttention(Replacement):
    def __init__(self, structure: Attention, fusion: FusionContext) -> None:
        super().__init__()
        self._fusion, self._structure = fusion, structure
        self._layers, out = [Projection(layer, fusion) for layer in structure.layers], Projection(structure.out, fusion)
        self._apart = _ThreeLayers(self._layers, fusion)
        self._norms = {place: one.norm for place, one in enumerate(structure.norms) if one}
        self._out, self._query_size = out.project, out.inputs

    def forward(
        self, hidden_states: Tensor, *_: Any, paged: Any, position_embeddings: _Rotary = None, **__: Any
    ) -> tuple[Tensor, None]:
        """`hidden_states` is [batch, length, hidden]."""
        output = self.run(hidden_states.flatten(0, 1), None, position_embeddings, paged)
        return output.unflatten(0, hidden_states.shape[:2]), None

    def run(self, x: Tensor, residual: Tensor | None, rotary: _Rotary, paged: Any) -> Tensor:
        """As `FusedMLP.run`."""
        own, rows, projected = self._structure, x.shape[0], list(self._project(x))
        if own.gated:
            projected[0], gate = projected[0].view(rows, -1, 2, own.dim).unbind(2)
        for place, norm in self._norms.items():  # each is over one head, or over all
            heads = projected[place].reshape(rows, -1, len(norm.weight))
            projected[place] = self._fusion.backend.rms_norm(heads, norm)
        q, k, v = (heads.view(rows, -1, own.dim) for heads in projected)
        attended = paged.attend(q, (k, v), own.scale, rotary=rotary if own.rotates else None, softcap=own.softcap)
        attended = attended * gate.sigmoid() if own.gated else attended
        return self._out(attended.flatten(1), out=residual, add=residual is not None)

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        if len(self._layers) == 1:
            joined = self._layers[0].project(x)
            key_size = (joined.shape[1] - self._query_size) // 2
            return joined.split_with_sizes((self._query_size, key_size, key_size), 1)
        return self._apart.project(x)


class FusedDeltaRule(Replacement):
    def __init__(self, structure: DeltaRule, fusion: FusionContext) -> None:
        super().__init__()
        self._backend, self._structure = fusion.backend, structure
        *first, last = (Projection(layer, fusion) for layer in structure.layers)
        self._project, self._decays = _ThreeLayers(first, fusion).project, last.project
        self._convolution = convolution_of(structure.convolution, silu=True)
        self._out = Projection(structure.out, fusion).project

    def forward(self, hidden_states: Tensor, *_: Any, paged: Any, **__: Any) -> Tensor:
        return self.run(hidden_states.flatten(0, 1), None, None, paged).unflatten(0, hidden_states.shape[:2])

    def run(self, x: Tensor, residual: Tensor | None, rotary: _Rotary, paged: Any) -> Tensor:
        """As `FusedMLP.run`."""
        backend, own, rows = self._backend, self._structure, len(x)
        mixed, gate, b = self._project(x)
        decay, rate = backend.delta_gates(self._decays(x), b, own.log_scale, own.bias)
        keys = (mixed.shape[1] - gate.shape[1]) // 2
        query, key, value = paged.convolve(mixed, self._convolution).split_with_sizes((keys, keys, gate.shape[1]), 1)
        query, key = query.view(rows, -1, own.key_size), key.view(rows, -1, own.key_size)
        found = paged.scan(ScanInputs(query, key, value.view(*decay.shape, -1), decay, rate), delta=True)
        normed = backend.gated_norm(found, gate.view(found.shape), own.norm.norm)
        return self._out(normed.flatten(1), out=residual, add=residual is not None)


class _Step(NamedTuple):
    """A `Sublayer`, ready to run."""

    before: RMSNorm | None
    fused: Callable[..., Tensor] | None
    other: Any  # a block that is not fused as a whole, such as a mixture of experts
    after: RMSNorm | None
    scale: float


class FusedLayer(Replacement):
    """The last kernel of each sublayer adds its result to the residual stream, so the input becomes the output."""

    overwrites_input = True  # unless somebody will look at it afterwards

    def __init__(self, structure: Layer, fusion: FusionContext) -> None:
        super().__init__()
        self._backend, self._steps = fusion.backend, [self._step(one, fusion) for one in structure.sublayers]

    def _step(self, sublayer: Sublayer, fusion: FusionContext) -> _Step:
        before, after = (None if one is None else one.norm for one in (sublayer.before, sublayer.after))
        block = sublayer.block
        if isinstance(block, Attention | GatedMLP | DeltaRule):
            return _Step(before, replacement(block, fusion).run, None, after, sublayer.scale)
        if isinstance(block, nn.Module):
            self.add_module(f"block_{len(self._modules)}", block)  # so that its own parts are replaced
            if is_recurrent(block):
                return _Step(before, partial(_run_recurrent, block), None, after, sublayer.scale)
        return _Step(before, None, block, after, sublayer.scale)

    def forward(
        self, hidden_states: Tensor, *_: Any, paged: Any, position_embeddings: _Rotary = None, **__: Any
    ) -> Tensor:
        hidden_states = hidden_states.contiguous() if self.overwrites_input else hidden_states.clone().contiguous()
        residual, rms_norm = hidden_states.view(-1, hidden_states.shape[2]), self._backend.rms_norm
        for before, fused, other, after, scale in self._steps:
            x = rms_norm(residual, before) if before else residual
            if fused and not after and scale == 1:
                fused(x, residual, position_embeddings, paged)
                continue
            result = fused(x, None, position_embeddings, paged) if fused else other(x.view_as(hidden_states))
            result = result.reshape_as(residual)
            if after and scale == 1:
                rms_norm(result, after, residual)
            else:
                residual.add_(rms_norm(result, after) if after else result, alpha=scale)
        return hidden_states


def _run_recurrent(block: nn.Module, x: Tensor, residual: Tensor | None, rotary: _Rotary, paged: Any) -> Tensor:
    """As `FusedMLP.run`, for a block that is not fused as a whole."""
    result = block(x[None], paged=paged)[0]
    return result if residual is None else residual.add_(result)


class FusedRouter(Replacement):
    def __init__(self, structure: Router, fusion: FusionContext) -> None:
        super().__init__()
        self._fusion, self._structure, self._linear = fusion, structure, Linear(structure.weight, None)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (backend, packed), own = self._fusion, self._structure
        logits = backend.project(hidden_states.flatten(0, -2), self._linear, packed)
        return logits, *backend.route(logits, own.choices, own.normalise, own.dtype)


class FusedExperts(Replacement):
    def __init__(self, structure: Mixture, fusion: FusionContext) -> None:
        super().__init__()
        self._backend, self._structure = fusion.backend, structure

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        launches_each_expert = not (self._backend.static or hidden_states.is_cpu)  # on a GPU without Triton
        if launches_each_expert or not 0 < len(hidden_states) <= MOST_ROWS:
            return self._structure.module(hidden_states, top_k_index, top_k_weights)
        return self._backend.run_experts(hidden_states, top_k_index, top_k_weights, self._structure.experts)
