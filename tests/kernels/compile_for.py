"""Compile the kernels for a named card, on any machine, and print the most shared memory that each one needs.

    python -m tests.kernels.compile_for CAPABILITY SHARED_BYTES DTYPE,HEAD_SIZE,GROUP [FAMILY]...

It runs in a process of its own, since Triton cannot both interpret and compile in one. The engine decodes on torch's
kernels, and each call of one also compiles its Triton version for the same arguments. With a FAMILY, that is every
kernel; without, attention alone. The FAMILY "recurrent" stands for the kernels of recurrent layers alone.
"""

import dataclasses
import functools
import itertools
import json
import os
import sys
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction

from decodelab import BeamHF, DoLa, Engine, Regex, Sampling, Speculative
from decodelab.kernels import backend, card_triton
from decodelab.kernels.convolution import Convolution
from decodelab.kernels.experts import MOST_ROWS, Experts
from decodelab.kernels.gated_norm import GatedRMSNorm
from decodelab.kernels.lora import Adapter
from decodelab.kernels.scan import ScanInputs
from decodelab.kernels.state_layout import Runs, StateLayout
from tests.models import byte_tokenizer, tiny

NEEDS = {}


class Allotted(Exception):
    """Shared memory is laid out before the slow last stages of compiling, which are left out."""


def compile_only(capability, shared_bytes):
    target, run = GPUTarget("cuda", capability, 32), JITFunction.run
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    card_triton.card = lambda device: card_triton.Card(capability, shared_bytes)
    done = set()

    def stop(self, source, metadata, *_):
        raise Allotted(metadata["shared"])

    def launch(self, *args, grid, warmup, **kwargs):
        given = [
            x if own.is_constexpr else getattr(x, "dtype", x is None) for own, x in zip(self.params, args, strict=False)
        ]
        if (key := (self, repr(given), repr(kwargs))) not in done:
            done.add(key)
            try:
                run(self, *args, grid=grid, warmup=True, **kwargs)
            except Allotted as allotted:
                name = f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}"
                NEEDS[name] = max(NEEDS.get(name, 0), *allotted.args)

    CUDABackend.make_ptx, JITFunction.run = stop, launch


def both(compiled, real):
    def call(*args, **kwargs):
        compiled(*args, **kwargs)
        return real(*args, **kwargs)

    return call


def use_both(everything):
    ours, theirs = backend.triton_backend(), backend.TORCH
    names = [field.name for field in dataclasses.fields(ours) if everything and callable(getattr(ours, field.name))]
    kernels = {name: both(getattr(ours, name), getattr(theirs, name)) for name in names}
    kernels["tile_size"], kernels["chunk_size"] = ours.tile_size, ours.chunk_size
    kernels["Attention"] = lambda layout: both(ours.Attention(layout), theirs.Attention(layout))
    backend.choose = lambda device: dataclasses.replace(theirs, static=True, **kernels)


def adapt(dtype):
    """LoRA's kernels, for few rows and for many."""
    for rows, rank, own in ((8, 16, torch.float32), (8, 64, torch.float32), (600, 64, torch.float32), (8, 4, dtype)):
        x = torch.zeros(rows, 1536, dtype=dtype)
        adapter = Adapter(torch.zeros(rank, 1536, dtype=own), torch.zeros(1536, rank, dtype=own), 2.0)
        backend.triton_backend().adapt(x, [x] * 3, [adapter] * 3)
        backend.triton_backend().adapt_gated(x, [x] * 2, [adapter] * 2)


def mix(dtype):
    """The experts' kernels, for every size of tile, found by pairs and by experts."""
    for rows, count, activation in itertools.product((1, 32, 64, MOST_ROWS), (8, 512), ("silu", "gelu_tanh")):
        weights = (torch.zeros(1, *shape, dtype=dtype).expand(count, -1, -1) for shape in ((1536, 2048), (2048, 768)))
        shares, chosen = backend.triton_backend().route(torch.zeros(rows, count, dtype=dtype), 2, True, dtype)
        x = torch.zeros(rows, 2048, dtype=dtype)
        backend.triton_backend().run_experts(x, chosen, shares, Experts(*weights, activation))


def recur(dtype):
    """The recurrent layers' kernels, in a step and in a prefill: Qwen3.5's shape, and Falcon-H1's."""
    kernels, index = backend.triton_backend(), torch.zeros(8, dtype=torch.int64)
    zeros = functools.partial(torch.zeros, dtype=dtype)
    for delta, key_size, value_size in (True, 128, 128), (False, 256, 64):
        runs = Runs(index[:6].view(2, 3), index.view(4, 2), index, kernels.chunk_size(dtype, value_size, key_size))
        for layout in StateLayout(index, index, index), StateLayout(index, index, index, runs):
            kernels.convolve(zeros(8, 6144), Convolution(zeros(6144, 4), None, silu=True), zeros(1, 3, 6144), layout)
            key, gates = zeros(8, 2, key_size), kernels.delta_gates(zeros(8, 4), zeros(8, 4), zeros(4), zeros(4))
            inputs = ScanInputs(key, key, zeros(8, 4, value_size), *gates)
            kernels.scan(inputs, delta, torch.zeros(1, 4, value_size, key_size), layout)
    kernels.gated_norm(zeros(8, 128), zeros(8, 128), GatedRMSNorm(zeros(128), 1e-6))


def main(capability, shared_bytes, shape, *families):
    compile_only(int(capability), int(shared_bytes))
    use_both(everything=bool(families))
    dtype, dim, group = shape.split(",")
    if families == ("recurrent",):
        recur(getattr(torch, dtype))
        return print(json.dumps(NEEDS))
    heads = {"head_dim": int(dim), "d_kv": int(dim), "num_attention_heads": int(group), "num_key_value_heads": 1}
    heads["hidden_size"] = 128 * int(group)
    wide = {"intermediate_size": 8192, "vocab_size": 150_000} if families else {}
    for family in families or ["llama"]:
        engine = Engine(tiny(family, **heads, **wide).to(getattr(torch, dtype)), byte_tokenizer())
        engine.generate([[1] * 200], BeamHF(32), max_new_tokens=2)
        if families:
            rules = {"bad_words_ids": [[1, 2]], "no_repeat_ngram_size": 3, "repetition_penalty": 1.2}
            engine.generate([[1] * 9], Sampling(top_k=50, top_p=0.9), max_new_tokens=2, forced_eos_token_id=1, **rules)
            engine.generate([[1] * 9], BeamHF(6), max_new_tokens=2, logprobs=5)
            engine.generate([[1] * 9], DoLa([0, 1]), max_new_tokens=2)
            rules = {"stop_strings": "ab", "logits_processor": [Regex("[a-z]+")], "eos_token_id": 1}
            engine.generate([[1] * 9], BeamHF(2), max_new_tokens=2, **rules)
            engine.generate([[1] * 9], Speculative(branching=[2]), max_new_tokens=4)
    if families:
        adapt(getattr(torch, dtype))
        mix(getattr(torch, dtype))
    print(json.dumps(NEEDS))


if __name__ == "__main__":
    main(*sys.argv[1:])
