"""The choice between the Triton kernels and their torch versions."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from decodelab.kernels.convolution import Convolution
from decodelab.kernels.experts import Experts
from decodelab.kernels.fork import Forked
from decodelab.kernels.gate import Activation
from decodelab.kernels.gated_norm import GatedRMSNorm
from decodelab.kernels.gumbel_sample import RandomKey
from decodelab.kernels.history import History
from decodelab.kernels.layout import Layout
from decodelab.kernels.linear import Linear, Packed
from decodelab.kernels.lora import Adapter
from decodelab.kernels.row_table import RowTable
from decodelab.kernels.scan import ScanInputs
from decodelab.kernels.slots import Allocation, Space
from decodelab.kernels.state_layout import StateLayout
from decodelab.kernels.topk_topp import Cut, Warp


@dataclass(frozen=True)
class Backend:
    """One implementation of every kernel. The torch files document the signatures."""

    static: bool  # no kernel asks the host anything, so a step can be padded, captured and run ahead of the host
    tile_size: Callable[[int, int, int, torch.dtype, bool], int]
    Attention: Callable[[Layout], Callable[..., Tensor]]
    store: Callable[[Tensor, Tensor, Tensor, tuple[Tensor, Tensor] | None, Tensor, Tensor, bool], None]
    convolve: Callable[[Tensor, Convolution, Tensor, StateLayout], Tensor]
    chunk_size: Callable[[torch.dtype, int, int], int]
    scan: Callable[[ScanInputs, bool, Tensor, StateLayout], Tensor]
    delta_gates: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    rms_norm: Callable[..., Tensor]
    gated_norm: Callable[[Tensor, Tensor, GatedRMSNorm], Tensor]
    gated: Callable[[Tensor, Tensor, Activation], Tensor]
    project: Callable[..., Tensor]
    project_qkv: Callable[[Tensor, Linear, Linear, Linear, Packed | None], Sequence[Tensor]]
    project_gated: Callable[[Tensor, Linear, Linear, Packed | None, Activation], Tensor]
    route: Callable[[Tensor, int, bool, torch.dtype], tuple[Tensor, Tensor]]
    run_experts: Callable[[Tensor, Tensor, Tensor, Experts], Tensor]
    adapt: Callable[[Tensor, Sequence[Tensor], Sequence[Adapter]], None]
    adapt_gated: Callable[[Tensor, Sequence[Tensor], Sequence[Adapter]], Tensor]
    logsumexp: Callable[[Tensor, Tensor], Tensor]
    shifted: Callable[[Tensor, Tensor, Tensor], Tensor]
    rank_and_entropy: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    jensen_shannon: Callable[[Tensor, Tensor], Tensor]
    top_candidates: Callable[[Tensor, Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]]
    ends: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int], Tensor]
    completes: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int], Tensor]
    move_rows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    keep_allowed: Callable[[Tensor, Tensor, Tensor], None]
    bias_words: Callable[[Tensor, History, Tensor, int], None]
    ban_ngrams: Callable[[Tensor, History, Tensor], None]
    penalise: Callable[[Tensor, History, Tensor, bool], None]
    force: Callable[[Tensor, Tensor], None]
    find_cut: Callable[[Tensor, Tensor, Warp], Cut]
    draw: Callable[[Tensor, Tensor, Cut, float | Tensor, RandomKey], Tensor]
    uniform: Callable[[RandomKey, int], Tensor]
    allocate: Callable[[Space, Tensor, Tensor], Allocation]
    checksum: Callable[[Sequence[Tensor]], Tensor]
    fork: Callable[..., Forked]
    read_rows: Callable[[RowTable, Tensor], RowTable]


_FILES = {
    "attention": ("tile_size", "Attention"),
    "store": ("store",),
    "convolution": ("convolve",),
    "scan": ("chunk_size", "scan", "delta_gates"),
    "norm": ("rms_norm",),
    "gated_norm": ("gated_norm",),
    "gate": ("gated",),
    "softmax": ("logsumexp", "shifted", "rank_and_entropy", "jensen_shannon"),
    "project": ("project", "project_qkv", "project_gated"),
    "experts": ("route", "run_experts"),
    "lora": ("adapt", "adapt_gated"),
    "candidates": ("top_candidates",),
    "ends": ("ends", "completes"),
    "scores": ("move_rows", "keep_allowed"),
    "words": ("bias_words",),
    "ngrams": ("ban_ngrams",),
    "penalties": ("penalise",),
    "force": ("force",),
    "topk_topp": ("find_cut",),
    "gumbel_sample": ("draw", "uniform"),
    "slots": ("allocate",),
    "checksum": ("checksum",),
    "fork": ("fork",),
    "row_table": ("read_rows",),
}


def _load(suffix: str, static: bool) -> Backend:
    modules = {file: importlib.import_module(f"decodelab.kernels.{file}{suffix}") for file in _FILES}
    return Backend(static, **{name: getattr(modules[file], name) for file, names in _FILES.items() for name in names})


TORCH = _load("", static=False)


@functools.cache
def triton_backend() -> Backend:
    """Imports Triton, which is optional."""
    return _load("_triton", static=True)


def choose(device: torch.device) -> Backend:
    return triton_backend() if device.type == "cuda" and importlib.util.find_spec("triton") else TORCH
