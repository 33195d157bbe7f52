"""A linear layer through the library that is quickest for a few rows. There is no Triton version: cuBLAS serves."""

import torch
from torch import Tensor
from torch.nn import functional

_X86_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch gives float32 to MKL, which on an AMD EPYC took 1.4 times as long as oneDNN for 1 to 64 rows."""
    if _X86_ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() and torch.backends.mkldnn.enabled:
        # The operator that torch.compile emits. The public route, through `to_mkldnn`, copies twice.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)
