"""A capturable step calls its own Python through `rows.on_host`, which sees just what `step` would see."""

import asyncio
import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace

import pytest
import torch

from decodelab import (
    SMC,
    BestOfN,
    Bounds,
    Branches,
    ConstrainedBeam,
    ContrastiveSearch,
    Engine,
    Greedy,
    Request,
    Strategy,
    takes_batches,
)
from decodelab.engine.base.graphs import Graphs
from decodelab.engine.core import loop
from tests.cache_free import letter_tokenizer, text_of
from tests.models import VOCAB, shared
from tests.references import assert_same

LINES = [[3, 4, 5, 6, 7, 8], [9], [10, 11, 12], [13, 14, 15, 16, 17], [4, 4]]  # five, so that a batch has padding


@dataclass(frozen=True)
class Dictated(Strategy):
    """`dictate(requests, lengths)` gives the tokens."""

    dictate: Callable
    declares: bool = True

    capturable = True

    def bounds(self, max_new_tokens):
        return Bounds(rows=1, calls_host=self.declares)

    def prepare_request(self, request, tokenizer):
        return []

    @takes_batches
    def step(self, rows):
        parent, token = torch.zeros_like(rows.length), rows.on_host(self.dictate, rows.length, like=rows.length)
        return Branches(parent, token, rows.score, rows.ends(parent, token))


class DictatedEagerly(Dictated):
    capturable = False


class DictatedAlone(DictatedEagerly):
    def step(self, rows):
        return super().step(rows)


def recite(requests, lengths):
    """It raises if it sees padding, or a request that has ended."""
    tokens = []
    for request, length in zip(requests, lengths, strict=True):
        line = request.request.record["line"]
        request.memory.append(length)
        assert torch.cat(request.memory).tolist() == list(range(len(request.memory)))
        assert request.path(0) == line[: length.item()]
        assert request.text(0, 3) == text_of([*line[: length.item()], 3])
        tokens.append([[*line, 0][length.item()]])
    return torch.tensor(tokens)


def requests_for(lines):
    return [Request([1, 2, place], record={"line": line}) for place, line in enumerate(lines)]


def spoken(results):
    return [result.outputs[0].token_ids[:-1] for result in results]


def engine_with_text(**settings):
    return Engine(shared(), letter_tokenizer(), **settings)


@pytest.mark.parametrize("preempted", [False, True])
@pytest.mark.parametrize("kind", [Dictated, DictatedEagerly, DictatedAlone])
def test_it_sees_each_step_of_each_request_once(kind, preempted, pace, all_are_preempted):
    if preempted:
        all_are_preempted()
    engine = engine_with_text()
    for lines in LINES, LINES[::-1]:
        assert spoken(engine.generate(requests_for(lines), kind(recite), max_new_tokens=9)) == lines
        assert bool(engine.stats.preemptions) == preempted
        assert 0 < engine.stats.user_seconds < engine.stats.seconds


def test_two_calls_share_no_call_of_the_function_and_an_exception_ends_only_its_own(pace):
    engine, batches = engine_with_text(), []

    def dictate(requests, lengths):
        batches.append({one.request.record["line"][0] for one in requests})
        if any(one.path(0) == [5, 5, 5] for one in requests):
            raise KeyError("mine")
        return recite(requests, lengths)

    async def both():
        calls = [requests_for([[first] * 6] * 2) for first in (5, 6)]
        started = [engine.agenerate(call, Dictated(dictate), max_new_tokens=9) for call in calls]
        return await asyncio.gather(*started, return_exceptions=True)

    for _ in range(2):
        error, results = asyncio.run(both())
        assert isinstance(error, KeyError)
        assert spoken(results) == [[6] * 6] * 2
    assert batches[:6].count({5}) >= 2 <= batches[:6].count({6})
    assert {5, 6} not in batches


@pytest.mark.parametrize(
    ("strategy", "error", "words"),
    [
        (Dictated(recite, declares=False), RuntimeError, r"Bounds\(calls_host=True\)"),
        (Dictated(lambda requests, lengths: [[3]]), TypeError, "a tensor, not list"),
        (Dictated(lambda requests, lengths: lengths[0]), ValueError, r"shape \[1, 1\], not \[1\]"),
        (Dictated(lambda requests, lengths: lengths / 2), TypeError, "int64, not torch.float32"),
    ],
)
def test_a_misuse_is_named(strategy, error, words):
    with pytest.raises(error, match=words):
        engine_with_text().generate(requests_for(LINES[:1]), strategy)


def test_a_request_that_is_kept_refuses_to_read_rows_that_are_gone():
    kept = []
    engine_with_text().generate([[1]], Dictated(lambda requests, lengths: kept.extend(requests) or lengths))
    with pytest.raises(RuntimeError, match="only until"):
        kept[0].path(0)


def test_the_graphs_keep_no_memory_of_a_request_alive(pace):
    references = []

    def dictate(requests, lengths):
        requests[0].memory.append(lengths)
        references.append(weakref.ref(lengths))
        return lengths + 3

    (engine := engine_with_text()).generate([[1]], Dictated(dictate), max_new_tokens=4)
    engine.generate([[1]], Greedy(), max_new_tokens=1)
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_a_scorer_serves_only_its_own_call_and_is_let_go_after_it(pace):
    @dataclass(frozen=True)
    class Potential:
        seen: list = field(default_factory=list, compare=False)

        def __call__(self, candidates):
            self.seen.append(len(candidates))
            return [0.0] * len(candidates)

    engine = engine_with_text()
    for _ in range(2):
        potential = Potential()
        engine.generate([[1]], SMC(potential, 2), max_new_tokens=4, ignore_eos=True)
        assert potential.seen == [2] * 4
        reference, potential = weakref.ref(potential), None
        gc.collect()
        assert reference() is None


class Recorded:
    """A potential that resamples often, and may run `inside` first."""

    def __init__(self, inside=lambda: None):
        self.inside, self.seen = inside, []

    def __call__(self, candidates):
        self.inside()
        self.seen += [(one.prompt, one.token_ids, one.text, one.finished) for one in candidates]
        return [sum(one.token_ids) % 5 for one in candidates]


class EagerSMC(SMC):
    """As a user may have written it when `SMC` had no graph."""

    def step_batch(self, rows):
        assert all(one.prompt_ids for one in rows.unbind())
        return super().step_batch(rows)


class EagerContrast(ContrastiveSearch):
    def step(self, rows):
        assert rows.score.tolist()
        return super().step(rows)


PROMPTS = [[1, 2, 3, 4, 5], [6], [7, 8, 9], [3] * 9, [2, 1]]
OPTIONS = {"max_new_tokens": 7, "eos_token_id": [0, 5, 11], "seed": 0}


def unless_the_last_is_seven(ids, scores):
    return scores - (ids[:, -1:] == 7) * torch.arange(VOCAB, device=scores.device)


@pytest.mark.parametrize("preempted", [False, True])
@pytest.mark.parametrize("options", [{}, {"logits_processor": [unless_the_last_is_seven], "stop_strings": ["a"]}])
def test_the_shipped_strategies_give_the_same_from_graphs(options, preempted, pace, all_are_preempted):
    engine, eager, captured = engine_with_text(), Recorded(), Recorded()
    expected = [engine.generate(PROMPTS, one, **OPTIONS, **options) for one in (EagerSMC(eager, 3), EagerContrast(3))]
    assert "EagerContrast is not capturable, so its steps run without a graph" in engine.stats.slow_paths
    assert len({len(output.token_ids) for result in expected[0] for output in result.outputs}) > 2
    if preempted:
        all_are_preempted()
    for strategy, results in zip((SMC(captured, 3), ContrastiveSearch(3)), expected, strict=True):
        assert_same(engine.generate(PROMPTS, strategy, **OPTIONS, **options), results)
        assert not any("without a graph" in cause for cause in engine.stats.slow_paths)
    assert sorted(captured.seen) == sorted(eager.seen)


@pytest.mark.parametrize("settings", [{"cache_tokens": 96}, {}])
def test_a_scorer_may_call_the_engine_between_the_graphs(settings, pace, small_steps):
    """Its calls take the blocks of the requests that wait for it, or grow the pool and so drop their graphs."""
    expected = engine_with_text().generate(PROMPTS, EagerSMC(eager := Recorded(), 3), **OPTIONS)
    engine, lengths = engine_with_text(block_size=4, **settings), iter([4, 4, 60, 8, 70, 80] * 9)

    def inside():
        (result,) = engine.generate([[next(lengths) % VOCAB] * next(lengths)], SMC(Recorded(), 2), max_new_tokens=2)
        assert result.outputs

    assert_same(engine.generate(PROMPTS, SMC(captured := Recorded(inside), 3), **OPTIONS), expected)
    assert sorted(captured.seen) == sorted(eager.seen)
    assert bool(engine.stats.preemptions) == bool(settings)


def test_a_scorer_without_a_hash_and_a_wrapper_still_work(pace):
    @dataclass
    class Weighted:
        weight: float

        def __call__(self, candidates):
            return [self.weight * one.logprob for one in candidates]

    engine, unhashable = engine_with_text(), SMC(Weighted(0.5), 3)
    hashable = replace(unhashable, potential=lambda candidates: Weighted(0.5)(candidates))
    assert_same(*(engine.generate(PROMPTS, BestOfN(base=one), **OPTIONS) for one in (hashable, unhashable)))


@pytest.mark.parametrize("strategy", [SMC(Recorded(), 3), ContrastiveSearch(3), ConstrainedBeam(3, constraints=[[4]])])
def test_a_subclass_that_declines_equality_runs_without_a_graph(strategy):
    @dataclass(frozen=True, eq=False)
    class Tagged(type(strategy)):
        tag: str = "mine"

    own = Tagged(**{one.name: getattr(strategy, one.name) for one in fields(strategy) if one.init})
    assert_same(*(engine_with_text().generate(PROMPTS, one, **OPTIONS) for one in (own, strategy)))


@pytest.mark.parametrize("pace", ["ahead"], indirect=True)
def test_a_later_call_captures_only_its_own_steps(pace, monkeypatch):
    engine, names, capture = engine_with_text(), [], Graphs._capture
    for _ in range(2):
        engine.generate(PROMPTS, SMC(Recorded(), 3), **OPTIONS)
    monkeypatch.setattr(Graphs, "_capture", lambda *given: names.append(given[1]) or capture(*given))
    engine.generate(PROMPTS, SMC(Recorded(), 3), **OPTIONS)
    assert set(names) == {"SMC"}


def test_rounding_does_not_order_particles_of_equal_weight(monkeypatch):
    def noisy(*given):
        scored = forward(*given)
        scored.logits.add_(2e-6 * torch.randn_like(scored.logits))
        return scored

    engine, forward = engine_with_text(), loop.forward
    options = OPTIONS | {"logits_processor": [unless_the_last_is_seven], "stop_strings": ["a"]}
    expected = engine.generate(PROMPTS, SMC(Recorded(), 3), **options)
    monkeypatch.setattr(loop, "forward", noisy)
    torch.manual_seed(0)
    for _ in range(8):
        assert_same(engine.generate(PROMPTS, SMC(Recorded(), 3), **options), expected)
