"""Reading a `History` inside a Triton kernel."""

import triton
import triton.language as tl


@triton.jit
def token_at(prompt: tl.tensor, size: tl.tensor, generated: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`prompt` and `generated` point to one row's tokens, and `size` is the prompt's length. -1 where not `mask`."""
    given = tl.load(prompt + index, mask & (index < size), -1)
    made = tl.load(generated + index - size, mask & (index >= size), -1)
    return tl.where(index < size, given, made.to(tl.int32))
