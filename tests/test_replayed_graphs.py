"""The stand-in for CUDA graphs shows each fault that real ones would."""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from decodelab import BeamHF, Engine, Greedy
from decodelab.engine.base.graphs import Graphs, between_graphs
from decodelab.kernels import backend
from tests import replayed_graphs
from tests.models import shared
from tests.references import assert_matches, hf_outputs
from tests.replayed_graphs import StaleAddress
from tests.strategies import Peeking

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has real graphs")

CPU = torch.device("cpu")


@pytest.fixture
def run(refused_captures):
    """Gives `function` the `values` as a tensor, through one cache that knows functions by their identity."""
    graphs = Graphs(CPU)

    @torch.inference_mode()
    def run(function, *values):
        return graphs.run("planted", function, lambda plan: function(plan["x"]), {"x": np.array(values)})

    return run


def test_python_between_two_graphs_runs_once_in_each_run_and_may_ask_the_host(run):
    outer, seen = [], []

    def function(x):
        outer.append(None)
        doubled, kept = 2 * x, x + 100

        def interlude():
            seen.append(doubled.tolist())
            doubled.add_(len(seen))
            return True

        between_graphs(interlude)
        between_graphs(lambda: True)
        return doubled + kept

    assert [run(function, value).tolist() for value in (1, 2, 3)] == [[104], [108], [112]]
    assert (seen, len(outer)) == ([[2], [4], [6]], 2)


def test_graphs_do_not_hold_the_tensors_that_they_give_an_interlude(run):
    made = []

    def function(x):
        made.append(weakref.ref(doubled := 2 * x))
        between_graphs(lambda given: given["whole"].add_(given["last"]) is not None, {"whole": doubled, "last": x[1:]})
        return doubled + 1

    assert [run(function, 1, last).tolist() for last in (1, 2, 3)] == [[4, 4], [5, 7], [6, 10]]
    assert [tensor() for tensor in made] == [None, None]


def test_waits_are_noted_around_an_interlude_and_not_within_it(run, monkeypatch, caplog):
    watching = []

    @contextmanager
    def noting_waits():
        watching.append([])
        yield watching[-1]
        watching.pop()

    def function(x):
        between_graphs(lambda: not watching)
        watching[-1].append("its last line")
        return x

    monkeypatch.setattr("decodelab.engine.base.graphs._noting_waits", noting_waits)
    assert [run(function, value).tolist() for value in (1, 2)] == [[1], [2]]
    assert "its last line makes the host wait" in caplog.text


@pytest.mark.parametrize("unfit_at", [1, 3])
def test_a_function_runs_plainly_from_when_its_graphs_cannot_go_on(run, unfit_at, caplog):
    turn = 0

    def function(x):
        values = [x.clone()]

        def interlude():
            if turn >= unfit_at:
                values[0] = x / 2
            return turn < unfit_at

        between_graphs(interlude)
        return values[0] + 1

    for turn in range(1, 5):
        assert run(function, turn).tolist() == [turn + 1 if turn < unfit_at else turn / 2 + 1]
    assert caplog.text.count("planted runs without CUDA graphs") == 1


def test_a_replay_computes_on_new_inputs_and_runs_no_python(run):
    calls = []

    def function(x):
        calls.append(None)
        return (x * 2)[1:].add_(x[0]).cumsum(0)

    assert [run(function, first, 2, 3).tolist() for first in (0, 1, 2)] == [[4, 10], [5, 12], [6, 14]]
    assert len(calls) == 2  # the first run, and the capture


def test_a_capture_changes_nothing_whether_by_torch_or_by_a_kernel(run):
    total, scores = torch.zeros(2), torch.ones(2, 2)

    def function(x):
        total.add_(x)
        backend.choose(CPU).force(scores, total.long() - 2)  # its torch version asks the host

    run(function, 1, 0)
    assert (total.tolist(), scores.tolist()) == ([1, 0], [[1, 1], [1, 1]])
    run(function, 2, 0)
    assert (total.tolist(), scores.tolist()) == ([3, 0], [[-torch.inf, 0], [1, 1]])


def test_a_python_value_stays_as_it_was_captured(run):
    def function(x):
        return x * factor

    factor = 2
    run(function, 1)
    factor = 3
    assert run(function, 5).tolist() == [10]


def test_a_replay_writes_to_the_buffer_that_was_captured(run):
    def function(x):
        buffer.add_(x)

    old = buffer = torch.zeros(1)
    run(function, 1)
    buffer = old.clone()
    run(function, 1)
    assert (old.item(), buffer.item()) == (2, 1)


@pytest.mark.parametrize("grow", [lambda old: old.repeat(2), lambda old: old.resize_(4096)], ids=["freed", "resized"])
def test_a_replay_names_a_buffer_that_has_gone(grow, run):
    def function(x):
        return buffer[:3] + x

    buffer = torch.zeros(3)
    run(function, 1)
    buffer = grow(buffer)
    with pytest.raises(StaleAddress, match=r"float32 \[3\] that it first gives to aten.add"):
        run(function, 1)


def test_an_output_holds_until_the_next_replay_and_its_copy_on_the_host_for_good(run):
    for function in torch.exp, torch.neg:
        run(function, 0)
    output = run(torch.exp, 0)
    copies = output.cpu(), output.to("cpu", non_blocking=True)
    run(torch.neg, 0)
    assert output.isnan().all()
    assert [copy.item() for copy in copies] == [1, 1]


SYNCS = {
    "item": lambda x: x[0].item(),
    "if": lambda x: 1 if x.any() else 0,
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: np.asarray(x),
    "cpu": lambda x: x.cpu(),
    "to": lambda x: x.to("cpu"),
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 0),
    "unique": lambda x: x.unique(),
    "equal": lambda x: torch.equal(x, x),
    "repeat": lambda x: x.repeat_interleave(x),
    "read by mask": lambda x: x[x > 0],
    "write by mask": lambda x: x.clone().__setitem__(x > 0, x[:1]),
    "slice by tensor": lambda x: x[: x[1]],
}
UPLOADS = {
    "tensor": lambda x: torch.tensor(1, device=x.device),
    "new_tensor": lambda x: x.new_tensor([1, 2]),
    "from_numpy": lambda x: torch.from_numpy(np.ones(2)).to(x.device),
    "index by list": lambda x: x[[1, 0]],
    "write a number by index": lambda x: x.clone().__setitem__(x, 5),
}
ALLOWED = {
    "index": lambda x: x[x],
    "fill by mask": lambda x: (y := x.clone(), y.__setitem__(x > 0, 5))[0],
    "fill a slice": lambda x: (y := x.clone(), y.__setitem__(slice(1), 5))[0],
    "repeat": lambda x: x.repeat_interleave(2),
    "where": lambda x: torch.where(x > 0, x, 7),
    "look only on a CPU": lambda x: x if x.is_cpu and not x.any() else x + x,
}


@pytest.mark.parametrize(
    ("function", "cause"),
    [pytest.param(function, "makes the host wait", id=name) for name, function in SYNCS.items()]
    + [pytest.param(function, "uploads from the host", id=name) for name, function in UPLOADS.items()],
)
def test_a_transfer_ends_the_capture(function, cause, run, refused_captures):
    run(function, 0, 1)
    assert cause in str(refused_captures.pop())


@pytest.mark.parametrize("function", ALLOWED.values(), ids=ALLOWED)
def test_what_only_looks_like_a_transfer_is_captured(function, run):
    run(function, 0, 1)
    assert run(function, 1, 0).tolist() == function(torch.tensor([1, 0])).tolist()


def test_a_refusal_that_nobody_expected_fails_the_test(monkeypatch):
    with pytest.raises(AssertionError, match="without its graph: tolist"), replayed_graphs.installed(monkeypatch):
        Graphs(CPU).run("planted", "key", lambda plan: plan["x"].tolist(), {"x": np.arange(2)})


@dataclass(frozen=True)
class Repeating(Greedy):
    word: str = "a"  # not a number, which the engine could give to a graph as data

    def step_batch(self, rows):
        branches = super().step_batch(rows)
        branches.token.fill_(len(self.word))
        return branches


def tokens(engine, prompt, strategy):
    (result,) = engine.generate([prompt], strategy, max_new_tokens=5, eos_token_id=[])
    return list(result.outputs[0].token_ids)


@pytest.mark.parametrize("pace", ["ahead"], indirect=True)
class TestInAnEngine:
    def test_a_warm_call_runs_from_graphs_alone(self, pace, monkeypatch):
        engine, prompt, run = Engine(shared(), reuse=False), [1, 2, 3], Graphs.run
        engine.generate([prompt], BeamHF(3), max_new_tokens=9)

        def replay_only(self, name, key, function, arrays):
            return run(self, name, key, lambda plan: pytest.fail(f"{name} ran outside its graph"), arrays)

        monkeypatch.setattr(Graphs, "run", replay_only)
        (result,) = engine.generate([prompt[::-1]], BeamHF(3), max_new_tokens=9)
        assert_matches(result, hf_outputs(shared(), prompt[::-1], BeamHF(3), max_new_tokens=9))

    def test_graphs_that_outlive_a_pool_are_caught(self, pace, small_steps, monkeypatch):
        def outgrow_the_pool():
            engine = Engine(shared(), reuse=False, block_size=1)
            for prompt in [1, 2], [1, 2] * 25, [1, 2]:
                tokens(engine, prompt, Greedy())

        outgrow_the_pool()
        monkeypatch.setattr(Graphs, "clear", lambda self: None)
        with pytest.raises(StaleAddress, match="the kernel store"):
            outgrow_the_pool()

    def test_a_key_that_omits_the_strategy_s_settings_gives_wrong_tokens(self, pace, monkeypatch):
        def two_calls():
            engine = Engine(shared(), reuse=False)
            return [tokens(engine, [1, 2], Repeating(word=word)) for word in ("a", "abc")]

        def known_by_name(self, name, key, function, arrays):
            return run(self, name, name if name == "Repeating" else key, function, arrays)

        assert two_calls() == [[1] * 5, [3] * 5]
        run = Graphs.run
        monkeypatch.setattr(Graphs, "run", known_by_name)
        assert two_calls() == [[1] * 5, [1] * 5]

    def test_a_strategy_that_counts_in_python_goes_wrong_as_on_a_gpu(self, pace):
        steps = []

        @dataclass(frozen=True)
        class Counting(Greedy):
            def step_batch(self, rows):
                steps.append(None)
                branches = super().step_batch(rows)
                branches.token.fill_(len(steps))
                return branches

        assert tokens(Engine(shared()), [1, 2], Counting()) == [1, 2, 2, 2, 2]

    def test_a_strategy_that_asks_the_host_runs_without_graphs(self, pace, refused_captures, caplog):
        (result,) = Engine(shared()).generate([[1, 2]], Peeking(), max_new_tokens=9)
        assert "makes the host wait" in str(refused_captures.pop())
        assert "Peeking runs without CUDA graphs" in caplog.text
        assert_matches(result, hf_outputs(shared(), [1, 2], Greedy(), max_new_tokens=9))
