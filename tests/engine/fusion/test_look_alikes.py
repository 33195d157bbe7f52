"""Modules that pass for a known structure in a short trial, and compute something else."""

import pytest
import torch
from torch import nn
from torch.nn.functional import silu

from decodelab.engine.fusion.modules import FusedLayer
from decodelab.engine.fusion.projection import FusionContext
from decodelab.engine.fusion.replace import fuse
from decodelab.engine.fusion.trial import TrialContext
from decodelab.kernels.backend import TORCH
from tests.models import DEVICE, tiny

FUSION = FusionContext(TORCH, None)


def fused(forward, scale=1.0):
    """The replacement's name for a module of transformers with this `forward` method, and what was left slow."""
    torch.manual_seed(0)
    part = type("Part", (nn.Module,), {"forward": forward, "__module__": "transformers.models.new"})()
    part.inner, part.down, part.weight = nn.Linear(8, 12, False), nn.Linear(6, 8, False), nn.Parameter(torch.randn(8))
    model = nn.Sequential(part)
    with torch.inference_mode():
        slow = fuse(model, FUSION, {}, lambda: model(scale * torch.randn(1, 4, 8)))
    return type(model[0]).__name__, [phrase.removeprefix("Part: not fused, since ") for phrase in slow]


def gated(own, x):
    gate, up = own.inner(x).chunk(2, -1)
    return own.down(silu(gate) * up)


def normed(own, x):
    return own.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def test_a_class_that_nobody_has_listed_is_fused():
    assert [fused(gated), fused(normed)] == [("FusedMLP", []), ("FusedNorm", [])]


def swapped(own, x):
    up, gate = own.inner(x).chunk(2, -1)
    return own.down(silu(gate) * up)


def test_swapped_halves_are_seen_even_where_the_activation_is_linear():
    assert fused(swapped, scale=1e-6) == ("Part", ["no fused kernel has its structure"])


def counting(own, x):
    own.calls = getattr(own, "calls", 0) + 1
    return normed(own, x)


def interleaved(own, x):
    gate, up = own.inner(x).view(1, 4, 6, 2).transpose(2, 3).flatten(2).chunk(2, -1)
    return own.down(silu(gate) * up)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda own, x: gated(own, x.clamp(max=1e4)), "it calls clamp"),
        (lambda own, x: gated(own, x) if x.shape[1] < 100 else x, "it compares sizes or values"),
        (lambda own, x: gated(own, x) if x.ndim != 2 else x, "it reads an argument's ndim"),
        (lambda own, x: gated(own, x[:, :100]), "it indexes a tensor"),
        (lambda own, x: gated(own, x) * (1 + 1e-6), "no fused kernel has its structure"),
        (lambda own, x: normed(own, x.view(1, 4, 1, 8)).view(1, 4, 8), "no fused kernel has its structure"),
        (counting, "it sets its own attributes"),
        (interleaved, "its replacement gave another result in a trial"),
    ],
)
def test_a_look_alike_stays_as_it_is(forward, cause):
    assert fused(forward) == ("Part", [cause])


class Skipping(nn.Module):
    """It may add a layer's input to its output, as a model with skip connections does."""

    def __init__(self, skips):
        super().__init__()
        body = tiny().model
        body.config._attn_implementation = "decodelab"
        self.layer, self.skips = body.layers[0], skips

    def forward(self, x):
        angles = torch.arange(32.0, device=DEVICE).view(1, 4, 8)
        output = self.layer(x, position_embeddings=(angles.cos(), angles.sin()), paged=TrialContext())
        return output + x if self.skips else output


@pytest.mark.parametrize("skips", [False, True])
def test_a_layer_adds_to_its_input_in_place_only_if_nothing_reads_that_again(skips):
    model, x = Skipping(skips), torch.randn(1, 4, 32, device=DEVICE)
    with torch.inference_mode():
        expected = model(x)
        assert fuse(model, FUSION, {}, lambda: model(x.clone())) == []
        torch.testing.assert_close(model(x.clone()), expected, atol=1e-4, rtol=1e-4)
    assert isinstance(model.layer, FusedLayer)
    assert model.layer.overwrites_input != skips
