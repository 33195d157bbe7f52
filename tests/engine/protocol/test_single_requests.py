"""What the engine does for `step`, it does once for the batch, and without waiting for the device."""

from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from torch.overrides import TorchFunctionMode

from decodelab import Bounds, Branches, Engine, Request, Settings, Strategy, takes_batches
from decodelab.engine.models.model import Model
from tests.models import VOCAB, shared
from tests.references import close, next_logprobs
from tests.strategies import ShrinkingBeam

READS = {"tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__index__"}


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names[function.__name__] += 1
        return function(*args, **kwargs or {})


@dataclass(frozen=True)
class Counted(Strategy):
    """Its step does nothing of its own. Request i keeps one or two rows, and only the first has state and extras."""

    calls: Calls

    def bounds(self, max_new_tokens):
        return Bounds(rows=2, parked=1)

    def row_state(self):
        return {"x": torch.tensor(0)}

    def step_batch(self, rows):
        zero = torch.zeros(1, dtype=torch.int64, device=rows.score.device)
        ready = [(zero.repeat(n), zero.repeat(n), zero.repeat(n).float(), zero.repeat(n) > 0) for n in (1, 2)]
        done = Branches(zero, zero, zero.float(), zero == 0)
        last, each = rows.length[0, 0].item() == 2, []
        with self.calls:
            for place, one in enumerate(rows.unbind()):
                one.log_softmax(), one.logits, one.best(None, 2), one.top(None, 2)
                more = {} if place else {"row_state": {"x": zero}, "extras": {"y": zero}}
                each.append(done if last else Branches(*ready[place % 2], **more))
            return Branches.stack(each, rows)


def test_the_engine_neither_waits_nor_launches_more_for_more_requests():
    counts = []
    for requests in 2, 12:
        results = Engine(shared()).generate([[1]] * requests, Counted(calls := Calls()))
        assert [result.outputs[0].token_ids for result in results] == [[0, 0, 0]] * requests
        assert not READS & calls.names.keys()
        # Reading a shape, taking a view or making a CPU's work fit its cache launches nothing.
        counts.append({name: n for name, n in calls.names.items() if name not in ("__get__", "__getitem__", "numel")})
    assert counts[0] == counts[1]
    assert counts[0]["cat"]


class Looking(ShrinkingBeam):
    def __init__(self, look):
        super().__init__(2)
        vars(self)["look"] = look

    def step(self, rows):
        self.look(rows)
        return super().step(rows)


def test_each_call_gives_tensors_that_the_step_may_overwrite():
    model, steps = shared(), []

    def look(rows):
        exact = torch.tensor([next_logprobs(model, rows.prompt_ids, rows.path(row)) for row in range(rows.width)])
        for _ in range(2):
            logprobs, (values, tokens), (total, *_) = rows.log_softmax(), rows.top(None, 3), rows.best(None, 1)
            torch.testing.assert_close(logprobs.cpu(), exact, atol=1e-4, rtol=1e-4)
            assert tokens.tolist() == exact.topk(3).indices.tolist()
            assert torch.equal(values, logprobs.gather(1, tokens))
            assert total.item() == close((rows.score[:, None] + logprobs).max().item())
            token, _ = rows.argmax()
            assert token.tolist() == exact.argmax(1).tolist()
            for tensor in logprobs, values, tokens, total, token:
                tensor.zero_()
        steps.append(rows.width)

    Engine(model).generate([[1], [2, 3], [4], [9, 9]], Looking(look), max_new_tokens=5, eos_token_id=[4, 7, 11])
    assert set(steps[4:]) == {1, 2}


def test_best_counts_a_score_that_the_step_has_edited():
    def look(rows):
        rows.score.fill_(100.0)
        assert rows.best(None, 1)[0].item() > 90

    assert all(one.outputs for one in Engine(shared()).generate([[1], [2]], Looking(look), max_new_tokens=3))


def test_top_obeys_the_processors_and_ends_with_impossible_places():
    def look(rows):
        values, tokens = rows.top(None, VOCAB + 1)
        assert values.isfinite().sum(1).tolist() == [2] * rows.width
        assert set(tokens[:, :2].flatten().tolist()) == {0, 1}

    (result,) = Engine(shared()).generate([[1]], Looking(look), suppress_tokens=[*range(2, VOCAB)], max_new_tokens=2)
    assert result.outputs


def test_prompts_of_like_lengths_share_a_pass_for_their_hidden_states(monkeypatch):
    shapes, alone = [], Model.alone
    monkeypatch.setattr(Model, "alone", lambda *args: shapes.append(list(args[2].shape)) or alone(*args))

    class Reading(Looking):
        def bounds(self, max_new_tokens):
            return Bounds(rows=2, reads_hidden=True)

    prompts = [[1] * 7, [2] * 20, [3] * 6, [4] * 19, [5]]
    Engine(shared()).generate(prompts, Reading(lambda rows: rows.prompt_hidden(1)), max_new_tokens=2)
    assert shapes == [[2, 20], [2, 7], [1]]


@dataclass(frozen=True)
class Reciting(Strategy):
    capturable = True

    def bounds(self, max_new_tokens):
        return Bounds(rows=1)

    def prepare_request(self, request, tokenizer):
        return Settings(lines=request.record["lines"])

    @takes_batches
    def step(self, rows):
        parent, token = torch.zeros_like(rows.length), rows.settings["lines"].long().gather(-1, rows.length)
        return Branches(parent, token, rows.score, rows.ends(parent, token))


class RecitingAlone(Reciting):
    capturable = False

    def step(self, rows):
        assert rows.settings["lines"].tolist() == rows.request.record["lines"]
        return super().step(rows)


@pytest.mark.parametrize("kind", [Reciting, RecitingAlone])
def test_a_step_gets_each_requests_own_settings(kind, pace):
    engine = Engine(shared())
    for lines in [[1, 2, 3], [4, 5, 6, 7], [8, 9, 10]], [[3, 2, 1], [6, 5, 4], [7, 7, 7, 7]]:
        results = engine.generate([Request([1], record={"lines": own}) for own in lines], kind(), max_new_tokens=3)
        assert [result.outputs[0].token_ids for result in results] == [own[:3] for own in lines]
