"""What the kernels need to know of the card that they run on.

From Hopper on, a kernel can start while the one before it still runs (programmatic dependent launch). A layer of a
small step is nine short kernels, and the memory would otherwise idle between them.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Card(NamedTuple):
    capability: int  # 86 for sm_86; 0 if it is not NVIDIA's
    shared_bytes: int  # the most shared memory that one program may have


@functools.cache
def card(device: torch.device) -> Card:
    """On a CPU the kernels run in Triton's interpreter, which has any amount of shared memory."""
    if device.type != "cuda":
        return Card(0, 2**31)
    found: Any = torch.cuda.get_device_properties(device)
    return Card(0 if torch.version.hip else 10 * found.major + found.minor, found.shared_memory_per_block_optin)


@functools.cache
def early(device: torch.device) -> dict[str, bool]:
    """Launch arguments for a kernel that calls `wait(EARLY)`."""
    return {"EARLY": True, "launch_pdl": True} if card(device).capability >= 90 else {"EARLY": False}


def roomy(device: torch.device) -> bool:
    """Whether it has an H100's shared memory, on which the larger tiles count."""
    return card(device).shared_bytes >= 227 * 1024


def tile_values(device: torch.device, dtype: torch.dtype) -> int:
    """How many values of a matmul's operands fit in shared memory, beside a kibibyte for indices.

    Before Ampere, Triton widens them all to float32.
    """
    capability, shared_bytes = card(device)
    return (shared_bytes - 1024) // (dtype.itemsize if capability >= 80 else 4)


@triton.jit
def wait(EARLY: tl.constexpr) -> None:
    """Until all earlier kernels are done. Every program must call it, before it touches anything but weights."""
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()
