import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which transformers may do

import gc
import importlib.util

import pytest
from hypothesis import settings

from decodelab.engine.core.loop import Loop
from decodelab.engine.records import history
from decodelab.engine.scheduling import pool_sizing, roster
from decodelab.kernels import backend
from tests import interpreter, preemption, replayed_graphs

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if item.get_closest_marker("hub"):
        item.add_marker(pytest.mark.extended)


def pytest_collection_finish():
    """The libraries' objects live for ever, and each full collection would walk them all."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and importlib.util.find_spec("triton")):
        pytest.skip("needs a CUDA device and Triton")


@pytest.fixture(autouse=True)
def pool_is_checked(monkeypatch):
    """After every step of every test the pools are sound, and after every call no request holds a block."""
    advance = Loop.advance

    def checked(self, driver):
        runners = self.runners
        advance(self, driver)
        for runner in runners:
            runner.cache.check()
        assert self.calls or not any(request.prompts or request.holders for request in driver.requests.values())

    monkeypatch.setattr(Loop, "advance", checked)


@pytest.fixture
def refused_captures(monkeypatch):
    """Gives a CPU the stand-in for CUDA graphs. A test that expects a capture to fail pops its error from here."""
    with replayed_graphs.installed(monkeypatch) as refused:
        # Unlike a real capture, the stand-in's computes a further step before it undoes it, and that needs room too.
        span = roster.Roster.span
        monkeypatch.setattr(roster.Roster, "span", lambda one, lines, more=0: span(one, lines, more + one.bounds.chain))
        yield refused


@pytest.fixture(params=["in_step", "ahead"])
def pace(request, monkeypatch):
    """Both ways to drive a device: step by step on torch's kernels, or padded and a step ahead of the host.

    On a GPU the second is the real thing, with Triton and graphs. On a CPU it borrows torch's kernels, and
    replays them from the stand-in for graphs.
    """
    if request.param == "in_step":
        monkeypatch.setattr(backend, "choose", lambda device: backend.TORCH)
    elif not torch.cuda.is_available():
        request.getfixturevalue("refused_captures")
    return request.param


@pytest.fixture
def small_steps(monkeypatch):
    """Pools and paths start from next to nothing, so that they grow many times within a short output."""
    monkeypatch.setattr(roster, "_LEAST_SPAN", 1)
    monkeypatch.setattr(pool_sizing, "_LEAST_BYTES", 0)
    monkeypatch.setattr(history, "_STAGED_ENTRIES", 1)


@pytest.fixture
def all_are_preempted(monkeypatch):
    """Once it is called: before every third step."""
    return lambda: preemption.preempt_often(monkeypatch)


@pytest.fixture
def own_accelerate_state():
    """accelerate keeps the first `Accelerator`'s settings for the whole process, and refuses others after it."""
    state = pytest.importorskip("accelerate.state")
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def triton():
    """The Triton kernels: compiled on a GPU, and interpreted without one."""
    pytest.importorskip("triton", reason="Triton is not installed")
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            interpreter.hasten(patch)
        yield backend.triton_backend()


@pytest.fixture(scope="session", params=["torch", "triton"])
def kernels(request):
    return backend.TORCH if request.param == "torch" else request.getfixturevalue("triton")
