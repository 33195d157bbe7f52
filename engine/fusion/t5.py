"""The blocks of T5's decoder, which attend to an encoder and so have none of the structures that a trace knows."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from decodelab.engine.fusion.projection import Projection
from decodelab.engine.fusion.trial import agree
from decodelab.kernels.norm import RMSNorm


def fuse_t5_blocks(decoder: Any, source: Tensor, has_hooks: Callable[[nn.Module], bool]) -> None:
    """Replace each block with only fused linear layers and no hooks, if the replacement reproduces a trial of it.

    `source` stands in for the encoder's output. In float16, HF clamps the sums and keeps some weights in float32.
    """
    trial = SimpleNamespace(attend=lambda q, kv, scale, **_: q * scale + (0 if kv is None else kv[0] - 2 * kv[1]))
    states = torch.arange(2 * source.numel(), device=source.device).sin().to(source.dtype).view(1, 2, -1)
    for index, block in enumerate(decoder.block):
        plain = not any(isinstance(part, nn.Linear) or has_hooks(part) for part in block.modules())
        dtypes = {part.weight.dtype for part in block.modules() if hasattr(part, "weight")}
        if plain and dtypes - {torch.uint8, torch.int8} in ({torch.float32}, {torch.bfloat16}):
            with torch.inference_mode():
                theirs = block(states, encoder_hidden_states=source, paged=trial)[0]
                ours = FusedT5Block(block)
                if agree(ours(states.clone(), paged=trial)[0], theirs, source.dtype):
                    decoder.block[index] = ours


class FusedT5Block(nn.Module):
    """A leaner block for T5's decoder. On a CPU, much of a step through HF's own goes to Python and temporaries.

    The position bias is in the layout, and the source's keys are in their pool.
    """

    def __init__(self, block: Any) -> None:
        super().__init__()
        own, cross, mlp = block.layer[0].SelfAttention, block.layer[1].EncDecAttention, block.layer[2].DenseReluDense
        self._own: list[Projection] = [own.q, own.k, own.v, own.o]
        self._cross: list[Projection] = [cross.q, cross.o]
        self._mlp: list[Projection] = [mlp.wi, mlp.wo] if hasattr(mlp, "wi") else [mlp.wi_0, mlp.wi_1, mlp.wo]
        self._activation = torch.relu_ if type(mlp.act) is nn.ReLU else mlp.act.forward
        norms = [RMSNorm(part.layer_norm.weight.detach(), part.layer_norm.variance_epsilon) for part in block.layer]
        self._norms = [partial(own.q.fusion.backend.rms_norm, norm=norm) for norm in norms]
        self._heads = own.n_heads, own.key_value_proj_dim

    def forward(self, hidden_states: Tensor, *_: Any, paged: Any, **__: Any) -> tuple[Tensor, None, None]:
        """`hidden_states` [batch, length, hidden] is added to in place."""
        residual = hidden_states.view(-1, hidden_states.shape[2])
        x = self._norms[0](residual)
        q, k, v = (layer.project(x).view(-1, *self._heads) for layer in self._own[:3])
        self._own[3].project(paged.attend(q, (k, v), 1.0).flatten(1), out=residual, add=True)

        q = self._cross[0].project(self._norms[1](residual)).view(-1, *self._heads)
        self._cross[1].project(paged.attend(q, None, 1.0).flatten(1), out=residual, add=True)

        x, (first, *gated, last) = self._norms[2](residual), self._mlp
        inner = self._activation(first.project(x))
        last.project(inner.mul_(gated[0].project(x)) if gated else inner, out=residual, add=True)
        return hidden_states, None, None
