import dataclasses
import itertools
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from decodelab import KEEP, BeamHF, BeamLegacy, Bounds, Branches, Engine, Greedy, Request, Sampling, Strategy
from tests.models import VOCAB, scripted_model, shared
from tests.references import (
    assert_matches,
    assert_right,
    close,
    hf_outputs,
    next_logprobs,
    random_options,
    random_prompt,
    right_outputs,
    shrinking_beam,
    token_logprobs,
)
from tests.strategies import BestFirst, ShrinkingBeam, VerifyTree


def test_a_strategy_for_one_request_runs_in_a_batch(pace):
    rng, model = random.Random(1), shared()
    requests = [Request(random_prompt(rng), ShrinkingBeam(4), **random_options(rng)) for _ in range(8)]
    for request, result in zip(requests, Engine(model).generate(requests), strict=True):
        assert_matches(result, shrinking_beam(model, request.prompt, BeamLegacy(4, 4), **request.options))


def test_a_tree_of_given_tokens_is_scored_in_one_pass(pace):
    rng, model = random.Random(2), shared(vocab_size=4)
    every_path = tuple(path for depth in (1, 2) for path in itertools.product(range(4), repeat=depth))
    prompts, engine = [random_prompt(rng, vocab=4) for _ in range(5)], Engine(model, block_size=4)

    results = engine.generate(prompts, VerifyTree(every_path), max_new_tokens=13)

    assert engine.stats.steps == 5  # one token, then three a pass
    for prompt, result in zip(prompts, results, strict=True):
        assert_matches(result, hf_outputs(model, prompt, Greedy(), max_new_tokens=13))
        (output,) = result.outputs
        assert output.token_logprobs == close(token_logprobs(model, prompt, output.token_ids))


def test_a_lopsided_tree_keeps_greedys_path_beside_other_strategies(pace):
    rng, model = random.Random(3), shared(vocab_size=4)
    tree = VerifyTree(((0,), (2,), (3,), (0, 0), (0, 1), (2, 2), (0, 0, 3), (2, 2, 2), (2, 2, 2, 2)))
    trees = [
        Request(random_prompt(rng, vocab=4), tree, max_new_tokens=n, eos_token_id=[1][: n % 2]) for n in range(1, 25)
    ]
    beam = Request([1, 2], BeamHF(2), max_new_tokens=9)
    *results, last = Engine(model, block_size=2).generate([*trees, beam])
    assert_right(model, beam, last)
    for request, result in zip(trees, results, strict=True):
        assert_matches(result, hf_outputs(model, request.prompt, Greedy(), **request.options))


def test_parked_rows_taken_up_best_first_find_the_likeliest_output(pace):
    rng, model = random.Random(4), shared(vocab_size=4, initializer_range=0.15)

    def every_output(prompt, tokens=(), total=0.0):
        if len(tokens) == 5 or tokens[-1:] == (0,):
            return [(list(tokens), total)]
        allowed = list(enumerate(next_logprobs(model, prompt + list(tokens))))[len(tokens) < 3 :]
        return [found for t, logprob in allowed for found in every_output(prompt, (*tokens, t), total + logprob)]

    prompts, engine = [random_prompt(rng, vocab=4) for _ in range(4)], Engine(model)
    results = engine.generate(prompts, BestFirst(150), max_new_tokens=5, min_new_tokens=3, eos_token_id=0, trace=True)

    for prompt, result in zip(prompts, results, strict=True):
        assert_matches(result, [max(every_output(prompt), key=lambda found: found[1])])
        assert result.outputs[0].logprob == close(result.outputs[0].score)
        assert "parked" in result.trace.fate
    expanded = [result.outputs[0].extras["expanded"] for result in results]
    assert max(expanded) > 5  # it went back to an earlier row
    assert engine.stats.rows == sum(expanded)  # and parked rows cost no pass


@dataclass(frozen=True)
class Summing(BeamLegacy):
    """Each row's state is the sum of its tokens."""

    def row_state(self):
        return {"sum": torch.tensor(100), "untouched": torch.tensor([1.5, 2.5])}

    def step_batch(self, rows):
        branches = super().step_batch(rows)
        total = rows.row_state["sum"].gather(1, branches.parent) + branches.token
        history = rows.tokens.sum(-1).gather(1, branches.parent) + branches.token
        untouched = rows.row_state["untouched"].sum(-1).gather(1, branches.parent)
        extras = {"sum": total, "history": history, "untouched": untouched}
        return dataclasses.replace(branches, row_state={"sum": total}, extras=extras)


def test_row_state_and_history_follow_forks(pace):
    rng, engine = random.Random(5), Engine(shared(), cache_tokens=400)
    for _ in range(2):  # the second call reuses rows, and graphs
        results = engine.generate([random_prompt(rng) for _ in range(7)], Summing(5, 5), eos_token_id=3)
        for output in (output for result in results for output in result.outputs):
            assert output.extras == {
                "sum": 100 + sum(output.token_ids),
                "history": sum(output.token_ids),
                "untouched": 4,
            }


class Scripted(Strategy):
    """Returns whatever `make(rows)` says, as lists."""

    def __init__(self, make, **bounds):
        self.make, self.limits = make, bounds

    def bounds(self, max_new_tokens):
        return Bounds(**{"rows": 2, **self.limits})

    def step(self, rows):
        fields = {"parent": [0], "token": [1], **self.make(rows)}
        count = len(fields["parent"])
        fields = {"score": [0.0] * count, "finished": [False] * count, **fields}
        return Branches(**{name: torch.tensor(value) for name, value in fields.items()})


def test_a_step_sees_its_request_and_its_seed():
    seen = []

    def look(rows):
        seen.append((rows.request.id, rows.prompt_ids, int(rows.seed)))
        return {"finished": [True]}

    engine, requests = Engine(shared()), [Request([1, 2], id="a"), Request([3], id="b")]
    for batch, seed in (requests, 0), (requests[::-1], 0), (requests, 1):
        results = engine.generate(batch, Scripted(look), seed=seed)
    assert results[0].outputs[0].finish_reason == "stop"
    assert [entry[:2] for entry in seen[:2]] == [("a", [1, 2]), ("b", [3])]
    assert seen[:2] == seen[2:4][::-1]
    assert len({seed for *_, seed in seen}) == 4

    for _ in range(2):
        torch.manual_seed(3)
        engine.generate(requests[:1], Scripted(look))
    engine.generate(requests[:1], Scripted(look))
    assert seen[-3] == seen[-2] != seen[-1]


def test_a_row_can_finish_as_it_is():
    def two_tokens(rows):
        ended = rows.ends(*torch.tensor([[0], [KEEP]], device=rows.score.device)).item()
        return {"token": [KEEP], "finished": [True]} if ended else {"token": [5 + int(rows.length[0])]}

    (result,) = Engine(scripted_model([5, 6])).generate([[6]], Scripted(two_tokens), eos_token_id=6)
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([5, 6], "eos")
    assert result.outputs[0].logprob == close(2 * math.log(0.93))


HEALTHY = Request([1, 2, 3], BeamHF(3), max_new_tokens=12)


@pytest.fixture(scope="module")
def healthy_outputs():
    return right_outputs(shared(), HEALTHY)


def park_then_extend(rows):
    return {"parent": [1]} if rows.width > 1 else {"parent": [0, 0], "token": [1, 2], "parked": [False, True]}


@pytest.mark.parametrize(
    ("make", "bounds", "message"),
    [
        (lambda _: {"parent": [7]}, {}, "parent that does not exist"),
        (lambda _: {"parent": [1]}, {}, "parent that does not exist"),
        (lambda _: {"parent": [-1]}, {}, "parent that does not exist"),
        (park_then_extend, {"parked": 1}, "still parked"),
        (lambda _: {"token": [VOCAB]}, {}, "outside the vocabulary"),
        (lambda _: {"token": [-2]}, {}, "outside the vocabulary"),
        (lambda _: {"score": [math.nan]}, {}, "NaN"),
        (lambda _: {}, {}, "past max_new_tokens"),
        (lambda _: {"parent": [0, 0, 0], "token": [1, 2, 3]}, {}, "more live or parked rows"),
        (lambda _: {"parent": [0, 0], "token": [1, 2], "parked": [False, True]}, {}, "more live or parked rows"),
        (lambda _: {"parent": [0, 0], "token": [1, 2], "finished": [False, True]}, {"shrinks": True}, "more live"),
        (lambda _: {}, {"nodes": 2}, "Bounds.nodes"),
        (lambda _: {"parent": [0, 1, 2], "token": [1, 1, 1]}, {"rows": 3, "chain": 2}, "Bounds.chain"),
        (lambda _: {"parent": [2, 0], "token": [1, 1]}, {"chain": 2}, "Bounds.chain"),
        (lambda _: {"parent": [0, 1], "token": [1, 1], "finished": [False, True]}, {"chain": 2}, "must be live"),
        (lambda _: {"token": [KEEP]}, {}, "added no token and finished nothing"),
        (lambda _: {"score": [-math.inf]}, {}, "finished nothing"),
    ],
)
def test_a_wrong_branch_fails_its_request_by_name_and_no_other(make, bounds, message, healthy_outputs, pace):
    faulty = Request([4, 5], Scripted(make, **bounds), max_new_tokens=8)
    bad, good = Engine(shared(), block_size=2).generate([faulty, HEALTHY])
    assert "Scripted" in bad.error
    assert message in bad.error
    assert bad.outputs == []
    assert_matches(good, healthy_outputs)


@dataclass(frozen=True)
class ChoosesAmongNaN(Strategy):
    """After the token 7, one of its scores is NaN. So are all those of its unused row."""

    draws: bool

    def bounds(self, max_new_tokens):
        return Bounds(rows=2, reads_prompt=True)

    def step(self, rows):
        scores, parent = rows.log_softmax(), torch.zeros_like(rows.length[..., :1])
        scores[..., 3].masked_fill_(rows.prompt[..., -1:] == 7, math.nan)
        scores.masked_fill_(~rows.live[..., None], math.nan)
        token = (rows.draw(parent, scores) if self.draws else rows.argmax(scores))[0][..., :1]
        return Branches(parent, token, rows.logprob(parent, token), rows.ends(parent, token))


class AllChooseAmongNaN(ChoosesAmongNaN):
    capturable = True
    step_batch = ChoosesAmongNaN.step


@pytest.mark.parametrize("draws", [False, True], ids=["argmax", "draw"])
@pytest.mark.parametrize("kind", [ChoosesAmongNaN, AllChooseAmongNaN])
def test_a_choice_among_nan_fails_its_request_alone(kind, draws, pace):
    results = Engine(shared()).generate([[1], [2, 7], [7, 2]], kind(draws), max_new_tokens=3, seed=0)
    message = f"at step 1, {kind.__name__} gave a branch or a token the score NaN"
    assert [result.error for result in results] == [None, message, None]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"token": [1, 2]}, ValueError, r"Scripted gave Branches.token the shape \[2\], not \[1\]"),
        ({"parent": [0.5]}, TypeError, "Scripted gave Branches.parent as torch.float32"),
        ({"finished": [1]}, TypeError, "Scripted gave Branches.finished as torch.int64"),
    ],
)
def test_a_wrong_shape_or_dtype_raises_with_the_strategys_name(fields, error, message):
    with pytest.raises(error, match=message):
        Engine(shared()).generate([[1]], Scripted(lambda _: fields))


def test_plain_subclasses_of_a_dataclass_keep_their_own_settings(pace):
    class Saying(Greedy):
        def __init__(self, token):
            self.token = token

        def step_batch(self, rows):
            path = super().step_batch(rows)
            return dataclasses.replace(path, token=torch.full_like(path.token, self.token))

    results = Engine(shared()).generate([Request([1], Saying(5)), Request([1], Saying(6))], max_new_tokens=3)
    assert [result.outputs[0].token_ids for result in results] == [[5] * 3, [6] * 3]


def test_numpy_numbers_serve_as_settings(pace):
    one, two = np.int64(1), np.int64(2)
    requests = [
        Request([1], s)
        for s in (BeamHF(two, np.float32(1), False, two), BeamLegacy(two), Sampling(two, one, top_k=two))
    ]
    assert [len(r.outputs) for r in Engine(shared()).generate(requests, max_new_tokens=two)] == [2, 1, 2]


def test_a_step_that_would_never_run_is_refused():
    with pytest.raises(TypeError, match="would never run"):
        type("Mine", (BeamHF,), {"step": lambda self, rows: None})


def test_a_capturable_strategy_must_be_frozen():
    with pytest.raises(TypeError, match="frozen dataclass"):
        Engine(shared()).generate([[1]], type("Mine", (Scripted,), {"capturable": True})(None))


def test_the_trace_is_the_tree_of_the_search(pace):
    requests = [Request([1, 2], trace=True), Request([1, 2])]
    traced, plain = Engine(shared()).generate(requests, BeamLegacy(3, 3), max_new_tokens=7, eos_token_id=[4, 5, 6])
    trace = traced.trace

    def path(node):
        return [] if node < 0 else [*path(trace.parent[node]), trace.token[node]]

    finished = [(path(node), trace.score[node]) for node, fate in enumerate(trace.fate) if fate == "finished"]
    assert_matches(traced, sorted(finished, key=lambda found: -found[1]))
    assert [len(path(node)) - 1 for node in range(len(trace.step))] == trace.step.tolist()
    assert plain.trace is None
