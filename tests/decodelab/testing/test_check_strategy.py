from dataclasses import dataclass, field, replace

import pytest
import torch

from decodelab import (
    BeamHF,
    BeamLegacy,
    Bounds,
    Branches,
    Companion,
    Greedy,
    Request,
    Sampling,
    Speculative,
    Strategy,
    check_strategy,
    toy_model,
)
from decodelab.engine.core import loop
from decodelab.engine.runner import reference
from decodelab.engine.scheduling import scheduler
from tests.models import DEVICE, shared, tiny
from tests.strategies import ShrinkingBeam

SHORT = {"prompts": ["12 34", "3"], "max_new_tokens": 4}


@pytest.mark.parametrize(
    "make",
    [
        lambda: BeamHF(3, num_return_sequences=2),
        lambda: BeamLegacy(3, 3),
        lambda: Sampling(n=2, top_p=0.9),
        lambda: Speculative(shared(), 2, Sampling(), branching=[2]),
        lambda: ShrinkingBeam(2),
    ],
    ids=["beam_hf", "beam_legacy", "sampling", "speculative", "a user's"],
)
def test_a_sound_strategy_passes_every_check(make):
    strategy, state = make(), torch.get_rng_state()
    report = check_strategy(strategy, **({} if type(strategy) is BeamHF else SHORT))
    assert report.passed, report
    assert str(report).startswith(f"{type(strategy).__name__} passed 8 of 8 checks")
    assert torch.equal(torch.get_rng_state(), state)


def test_greedy_passes_at_either_pace(pace):
    assert str(check_strategy(Greedy(), device=DEVICE, **SHORT)).startswith("Greedy passed 8 of 8")


class Best(Strategy):
    """Greedy decoding, with places to plant a fault."""

    def bounds(self, max_new_tokens):
        return Bounds(rows=1)

    def scores(self, rows):
        return rows.process(rows.log_softmax())

    def ends(self, rows, parent, token):
        return rows.ends(parent, token)

    def spoil(self, branches, rows):
        return branches

    def step(self, rows):
        total, parent, token = rows.best(self.scores(rows), 1)
        return self.spoil(Branches(parent, token, total, self.ends(rows, parent, token)), rows)


class ReadsEverything(Best):
    """Text, a record, hidden states and a second prompt decide its tokens, and it forces a word."""

    def bounds(self, max_new_tokens):
        return Bounds(rows=1, reads_hidden=True)

    def companions(self):
        return {"other": Companion(prompt=lambda request, ids: [{"role": "user", "content": "Something else"}])}

    def prepare_request(self, request, tokenizer):
        return tokenizer.encode(request.record["word"])

    def scores(self, rows):
        scores = rows.log_softmax() + rows.companion("other").log_softmax() + rows.head(rows.hidden(3)).log_softmax(-1)
        return rows.process(scores - len(rows.text(0)))

    def spoil(self, branches, rows):
        return replace(branches, then=[rows.memory if rows.length[0] == 2 else []])


def test_a_strategy_may_read_all_that_the_protocol_offers():
    prompts = [Request(text, record={"word": word}) for text, word in [("12 34", "Hé"), ("Why?", "so")]]
    assert str(check_strategy(ReadsEverything(), prompts)).startswith("ReadsEverything passed 8 of 8")


class GlobalRandomness(Best):
    def scores(self, rows):
        return super().scores(rows) + torch.rand_like(rows.logits)


class CountsOnSelf(Best):
    steps = 0

    def scores(self, rows):
        self.steps += 1
        return super().scores(rows) - 0.01 * self.steps


class LastTokenOnSelf(Best):
    def scores(self, rows):
        scores = super().scores(rows)
        if rows.length[0]:
            scores[:, self.last] -= 5
        self.last = scores.argmax()
        return scores


class AveragesTheBatch(Best):
    def step_batch(self, rows):
        total, parent, token = rows.best(rows.process(rows.logits - rows.logits.mean(0) / 2), 1)
        return Branches(parent, token, total, rows.ends(parent, token))


class AssumesOneStep(Greedy):
    def step_batch(self, rows):
        branches = super().step_batch(rows)
        return replace(branches, score=branches.score - rows.length[0, 0])


class IgnoresProcessors(Best):
    def scores(self, rows):
        return rows.log_softmax()


class WritesAfterAllIsBanned(Best):
    def spoil(self, branches, rows):
        return replace(branches, score=rows.score + rows.logprob(branches.parent, branches.token))


class PassesTheLimit(Best):
    def ends(self, rows, parent, token):
        return torch.isin(token, rows.stop_token_ids)


class PassesTheEos(Best):
    def ends(self, rows, parent, token):
        return rows.length[parent] + 1 >= rows.max_new_tokens


class KnowsOnlyStopIds(Best):
    def ends(self, rows, parent, token):
        return torch.isin(token, rows.stop_token_ids) | (rows.length[parent] + 1 >= rows.max_new_tokens)


class WrongShape(Best):
    def spoil(self, branches, rows):
        return replace(branches, token=branches.token[None])


class WrongParent(Best):
    def spoil(self, branches, rows):
        return replace(branches, parent=branches.parent + 7)


class TooWide(ShrinkingBeam):
    def __init__(self):
        super().__init__(3)

    def bounds(self, max_new_tokens):
        return Bounds(rows=2)


class NoBounds(Strategy):
    pass


class Raises(Best):
    def scores(self, rows):
        return rows.request.record["missing"]


@dataclass(frozen=True)
class Hoards(Best):
    seen: list = field(default_factory=list)

    def scores(self, rows):
        self.seen.append(rows.logits)
        return super().scores(rows)


HOARD = []


class HoardsInAGlobal(Best):
    def scores(self, rows):
        HOARD.append(rows.logits)
        return super().scores(rows)


@pytest.mark.parametrize(
    ("kind", "failed", "message"),
    [
        (GlobalRandomness, "repeats", "rows.draw"),
        (CountsOnSelf, "repeats", "never on self"),
        (LastTokenOnSelf, "batching", "gives another result alone"),
        (AveragesTheBatch, "batching", "has the tokens"),
        (AssumesOneStep, "preemption", "when preempted: output 0 of the request '1' has the score"),
        (IgnoresProcessors, "bans", "] was banned"),
        (WritesAfterAllIsBanned, "bans", "every token was banned"),
        (PassesTheLimit, "runs", "past max_new_tokens"),
        (PassesTheEos, "limits", "which is an EOS"),
        (KnowsOnlyStopIds, "limits", "stopping criterion"),
        (WrongShape, "runs", "Branches.token the shape [1, 1], not [1]"),
        (WrongParent, "runs", "a parent that does not exist"),
        (TooWide, "runs", "than its Bounds allow"),
        (NoBounds, "runs", "must define bounds"),
        (Raises, "runs", "raised KeyError in scores (test_check_strategy.py, line"),
        (Hoards, "memory", "keeps tensors"),
        (HoardsInAGlobal, "memory", "keeps tensors"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_fails_its_own_check_by_name(kind, failed, message):
    report = check_strategy(kind(), **SHORT)
    assert not report.passed
    assert not report
    # What leaks between requests may also show when one of them sits out.
    assert list(report.failures) in ([failed], *[[failed, "preemption"]] * (failed == "batching")), report
    assert report.failures[failed].startswith(kind.__name__)
    assert message in report.failures[failed]
    assert report.failures[failed] in str(report)


def test_a_wrong_cache_a_wrong_replay_and_a_lost_block_are_seen(monkeypatch):
    """A strategy can hardly cause these, so the faults are planted in the engine."""
    score = reference.CacheFreeRunner.score
    monkeypatch.setattr(reference.CacheFreeRunner, "score", lambda *given, **more: 1.1 * score(*given, **more))
    recompute = loop.recompute

    def forgetful(roster, *given):
        recompute(roster, *given)
        roster.pools[0].entries.zero_()

    monkeypatch.setattr(loop, "recompute", forgetful)
    assert list(check_strategy(Greedy(), **SHORT).failures) == ["cache", "preemption"]

    monkeypatch.undo()  # with the test suite's own watch on the pools
    monkeypatch.setattr(scheduler.TailBlocks, "close", lambda tail: None)
    assert "blocks of the cache held" in check_strategy(Greedy(), **SHORT).failures["memory"]


def test_a_near_tie_that_rounding_flips_is_excused():
    model = tiny(vocab_size=16)
    with torch.no_grad():
        head = model.lm_head.weight
        head[8:] = head[:8] * (1 + 1e-7 * torch.randn_like(head[8:]))
    report = check_strategy(Greedy(), model=model, max_new_tokens=6)
    assert report.passed, report
    assert "apart from rounding at a near tie" in str(report)


def test_what_could_not_be_checked_is_said():
    model, tokenizer = toy_model({"a": {"<eos>": 1}})
    report = check_strategy(Greedy(), "a", model=model.to(DEVICE), tokenizer=tokenizer)
    assert report.passed
    skipped = [line.split()[1] for line in str(report).splitlines() if line.split()[0] == "skipped"]
    assert skipped == ["batching", "preemption", "bans"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": Greedy}, "an instance of a Strategy"),
        ({"prompts": []}, "prompts is empty"),
        ({"prompts": [Request("1", Sampling())]}, "a strategy of its own"),
        ({"prompts": [3.5]}, "each prompt must be"),
        ({"max_new_token": 3}, "did you mean max_new_tokens"),
        ({"suppress_tokens": [999]}, "suppress_tokens must be"),
        ({"model": lambda: tiny().half()}, "must be in float32"),
        ({"model": shared, "device": "cpu"}, "move your own"),
    ],
)
def test_a_wrong_argument_raises_and_is_not_blamed_on_the_strategy(arguments, message):
    model = {"model": arguments["model"]()} if "model" in arguments else {}
    with pytest.raises((TypeError, ValueError), match=message):
        check_strategy(**{"strategy": Greedy(), **arguments, **model})
