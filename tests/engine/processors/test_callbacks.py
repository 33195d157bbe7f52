"""What the caller's Python costs, and how it shares a step with other requests."""

import gc
import time
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch.overrides import TorchFunctionMode

from decodelab import BeamHF, Bounds, Branches, Engine, Greedy, Processor, Request, Sampling, Speculative, Strategy
from decodelab.engine.core import loop
from decodelab.engine.processors.callbacks import Callbacks
from decodelab.engine.step.group import Group
from tests.models import DEVICE, VOCAB, shared, tiny
from tests.references import assert_same
from tests.strategies import BestFirst

ahead = pytest.mark.parametrize("pace", ["ahead"], indirect=True)
PROMPTS = [[1, 2, 3], [4], [5, 6], [7, 8, 9, 10], [11]]


def unchanged(ids, scores):
    return scores


def tilted(ids, scores):
    return scores + torch.arange(VOCAB, device=DEVICE).roll(ids.shape[1]) / 5


class State:
    def __init__(self, path):
        self.path = path


class Watching(Processor):
    """A state is its row's prompt and tokens."""

    def __init__(self):
        self.calls, self.made, self.alive, self.most_alive = [], [], weakref.WeakSet(), 0

    def start(self, prompt_ids):
        return self._state(tuple(prompt_ids))

    def advance(self, state, token):
        return self._state((*state.path, token))

    def __call__(self, states, scores):
        self.calls.append([state.path for state in states])
        self.most_alive = max(self.most_alive, len(self.alive))
        return scores + torch.tensor([[sum(state.path) % VOCAB == t for t in range(VOCAB)] for state in states]).to(
            scores
        )

    def _state(self, path):
        self.made.append(path)
        self.alive.add(state := State(path))
        return state


def as_function(ids, scores):
    """What `Watching` does."""
    return scores + (ids.sum(1, keepdim=True) % VOCAB == torch.arange(VOCAB, device=DEVICE))


@pytest.mark.parametrize("strategy", [Greedy(), Sampling(), BeamHF(3)], ids=lambda one: type(one).__name__)
def test_a_processor_is_called_once_a_step_for_all_the_requests_that_share_it(strategy, pace):
    def run(processor):
        chains = [[processor], [tilted, processor], [processor, tilted], [tilted], []]
        requests = [Request(prompt, logits_processor=chain) for prompt, chain in zip(PROMPTS, chains, strict=True)]
        return Engine(shared()).generate(requests, strategy, max_new_tokens=7, seed=0)

    assert_same(run(watching := Watching()), run(as_function))
    assert len(watching.calls) == 7
    assert {path[0] for path in watching.calls[-1]} == {1, 4, 5}
    assert len(watching.made) == len(set(watching.made))


@pytest.mark.parametrize(
    ("strategy", "rows"),
    [(Sampling(4), 4), (BeamHF(4), 4), (Speculative(shared(), 3), 8)],
    ids=["samples", "beams", "draft"],
)
def test_states_die_with_their_rows(strategy, rows, pace):
    watching, engine = Watching(), Engine(shared())
    results = engine.generate(PROMPTS[:2], strategy, max_new_tokens=60, logits_processor=[watching], seed=0)
    assert watching.most_alive <= 2 * (rows + 2) < len(watching.made) / 4
    assert not watching.alive
    assert_same(
        results, engine.generate(PROMPTS[:2], strategy, max_new_tokens=60, logits_processor=[as_function], seed=0)
    )


@dataclass(frozen=True)
class Interjecting(Strategy):
    """Greedy, with some given tokens after each of its own."""

    def bounds(self, max_new_tokens):
        return Bounds(rows=1)

    def step(self, rows):
        token, _ = rows.argmax()
        parent = torch.zeros_like(token)
        return Branches(parent, token, rows.score, rows.ends(parent, token), then=[[3, 1, 4, 1, 5, 9]])


@pytest.mark.parametrize("strategy", [Interjecting(), BestFirst(400), Sampling(3)], ids=lambda one: type(one).__name__)
def test_a_state_follows_given_tokens_parked_rows_and_preemptions(strategy, all_are_preempted):
    options = {"max_new_tokens": 4 if isinstance(strategy, BestFirst) else 24, "seed": 0}
    expected = Engine(shared()).generate(PROMPTS[:2], strategy, logits_processor=[as_function], **options)
    all_are_preempted()
    assert_same(Engine(shared()).generate(PROMPTS[:2], strategy, logits_processor=[Watching()], **options), expected)


def test_the_engine_does_next_to_nothing_for_each_request(monkeypatch):
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += function.__name__ != "__get__"
            return function(*args, **kwargs or {})

    def operations(requests):
        counting, process = Counting(), Callbacks.process
        with monkeypatch.context() as patch:
            patch.setattr(Callbacks, "process", lambda *given: counted(counting, process, given))
            Engine(shared()).generate([[1, 2]] * requests, Sampling(4), max_new_tokens=1, logits_processor=[unchanged])
        return counting.calls

    def counted(counting, process, given):
        with counting:
            process(*given)

    assert operations(34) - operations(2) == 32  # a view of each one's ids


@ahead
def test_a_later_call_finds_the_graphs_and_never_waits_for_its_forward_pass(pace, monkeypatch):
    def run(processor):
        requests = [Request(PROMPTS[0]), *(Request(prompt, logits_processor=[processor]) for prompt in PROMPTS[1:])]
        return engine.generate(requests, Sampling(2), seed=0, max_new_tokens=9, repetition_penalty=1.2)

    engine, step = Engine(shared(), reuse=False), Group.step
    first = run(as_function)
    assert run(unchanged) != first
    graphs = engine.stats.graphs
    set_sync_mode = torch.cuda.set_sync_debug_mode if DEVICE.type == "cuda" else lambda mode: None
    monkeypatch.setattr(Group, "_step", lambda *_, **__: pytest.fail("a step ran outside its graphs"))
    monkeypatch.setattr(Group, "step", lambda *given: set_sync_mode("error") or step(*given))
    try:
        again = run(lambda ids, scores: as_function(ids, scores))
    finally:
        set_sync_mode("default")
    assert_same(again, first)
    assert engine.stats.graphs == graphs


@ahead
def test_callbacks_run_beside_a_forward_pass_that_did_not_wait_and_see_no_step_too_many(pace, monkeypatch):
    engine, in_flight, lengths, forward = Engine(shared()), [], [], loop.forward
    monkeypatch.setattr(
        loop, "forward", lambda *a: in_flight.append(len(engine._core.loops[0]._in_flight)) or forward(*a)
    )
    own = {"logits_processor": lambda ids, scores: lengths.append(ids.shape[1]) or scores}
    own["stopping_criteria"] = lambda ids, _: ids.shape[1] == 5
    engine.generate([Request([1], **own), [2]], Greedy(), max_new_tokens=8)
    assert lengths == [1, 2, 3, 4]
    assert in_flight == [0] + [1] * 7


@ahead
def test_the_graphs_keep_no_callback_alive(pace):
    engine, processor = Engine(shared()), Watching()
    engine.generate(PROMPTS, Greedy(), logits_processor=[processor])
    reference, processor = weakref.ref(processor), None
    gc.collect()
    assert reference() is None


def test_scores_that_a_processor_keeps_stay_as_it_saw_them(pace):
    kept = []
    options = {"logits_processor": lambda _, scores: kept.append(scores) or scores + 1, "output_logits": True}
    (result,) = Engine(shared()).generate([[1, 2]], Greedy(), max_new_tokens=5, **options)
    assert torch.equal(torch.stack(kept), torch.stack(result.logits))


def test_a_callback_may_call_the_engine_between_its_steps_graphs(pace):
    engine = Engine(shared())

    def asking(ids, scores):
        (result,) = engine.generate([ids[0].tolist() * 9], Greedy(), max_new_tokens=2, logits_processor=[tilted])
        scores[:, result.outputs[0].token_ids[-1]] += 4
        return scores

    found = engine.generate(PROMPTS[:2], Greedy(), max_new_tokens=6, logits_processor=[asking])
    assert_same(found, Engine(shared()).generate(PROMPTS[:2], Greedy(), max_new_tokens=6, logits_processor=[asking]))


def test_the_stats_name_what_was_slow_and_the_users_share_of_the_time(pace):
    engine = Engine(tiny())
    engine.generate(PROMPTS, BeamHF(2), bad_words_ids=[[3]])
    assert (engine.stats.slow_paths, engine.stats.user_seconds, engine.stats.user_share) == ([], 0, 0)

    slow = {"logits_processor": lambda _, scores: time.sleep(0.05) or scores, "stopping_criteria": lambda *_: False}
    for strategy, named in (Greedy(), []), (Interjecting(), ["Interjecting"]):
        engine.generate([[1]], strategy, max_new_tokens=1, **slow)
        stats = engine.stats
        assert [cause.split()[0] for cause in stats.slow_paths] == [*named, "logits_processor", "stopping_criteria"]
        assert 0.05 <= stats.user_seconds < stats.seconds
        assert stats.user_share == stats.user_seconds / stats.seconds


def test_the_stats_name_a_hook_and_count_its_time():
    engine = Engine(model := tiny())
    model.model.layers[0].mlp.register_forward_hook(lambda *_: time.sleep(0.02))
    for _ in range(2):
        engine.generate([[1, 2]], Greedy(), max_new_tokens=3)
        assert any("layers.0.mlp" in cause for cause in engine.stats.slow_paths)
        assert 0.06 <= engine.stats.user_seconds < engine.stats.seconds
