"""The kernels fit the shared memory of the cards that people have."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("triton", reason="Triton is not installed")

CARDS = {"T4": (75, 65_536), "A100": (80, 166_912), "RTX 3090": (86, 101_376), "RTX 4090": (89, 101_376)}
CARDS |= {"H100": (90, 232_448), "B200": (100, 232_448), "RTX 5090": (120, 101_376)}


def assert_fits(card, shape, *families):
    capability, room = CARDS[card]
    command = [sys.executable, "-m", "tests.kernels.compile_for", str(capability), str(room), shape, *families]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    needs = json.loads(done.stdout)
    assert needs["scan_triton._run" if "recurrent" in families else "attention_triton._attend"] > 0
    assert {name: need for name, need in needs.items() if need > room} == {}
    return needs


@pytest.mark.extended
@pytest.mark.parametrize(("card", "dtype"), [("RTX 3090", "float32"), ("T4", "float32"), ("T4", "float16")])
def test_attention_fits_with_heads_of_256(card, dtype):
    assert_fits(card, f"{dtype},256,2")


@pytest.mark.slow
@pytest.mark.parametrize(("card", "dtype"), [("RTX 3090", "float32"), ("T4", "float16")])
def test_attention_fits_with_gemma_4s_heads_of_512(card, dtype):
    assert_fits(card, f"{dtype},512,4")


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", ["float32,256,2", "float32,128,71", "float16,64,71", "float16,128,4", "float16,256,8"]
)
@pytest.mark.parametrize("card", CARDS)
def test_attention_fits_in_every_shape(card, shape):
    assert_fits(card, shape)


@pytest.mark.parametrize(
    ("card", "dtype"),
    [
        pytest.param(
            card, dtype, marks=pytest.mark.extended if (card, dtype) == ("H100", "bfloat16") else pytest.mark.slow
        )
        for card in CARDS
        for dtype in ("float32", "float16" if card == "T4" else "bfloat16")
    ],
)
def test_the_kernels_of_recurrent_layers_fit(card, dtype):
    assert len(assert_fits(card, f"{dtype},0,0", "recurrent")) == 6


@pytest.mark.slow
@pytest.mark.parametrize("card", ["T4", "RTX 4090", "B200"])
def test_every_kernel_fits(card):
    needs = assert_fits(card, "float16,128,4", "llama", "gemma2", "phi3", "t5")
    assert len(needs) > 15
    assert needs["experts_triton._expert"] > 0
