"""`Branches.embedding`, against HF's `inputs_embeds`."""

import copy
import math
from dataclasses import dataclass, replace

import pytest
import torch

from decodelab import (
    KEEP,
    BeamHF,
    Bounds,
    Branches,
    CacheError,
    Companion,
    Engine,
    Greedy,
    Request,
    Strategy,
    check_strategy,
    program,
    takes_batches,
)
from decodelab.engine.scheduling import embedding_store, recompute
from tests.cache_free import embedded, logits_after
from tests.models import DEVICE, VOCAB, shared, tiny
from tests.references import assert_right, assert_same, close

PROMPTS = [[1, 2, 3, 4, 5, 6, 7], [8], [9, 3, 9]]
WEIGHTS = 1.0, 0.7, 0.4


@dataclass(frozen=True)
class Blends(Strategy):
    """A beam whose children all record their parent's best token, and are fed it blended with the next id.

    A child of the weight 1 is an ordinary token. Each row notes the weights along its path, as digits.
    """

    def bounds(self, max_new_tokens):
        return Bounds(rows=3, outputs=3)

    def row_state(self):
        return {"digits": torch.zeros(16, dtype=torch.int64)}

    def step(self, rows):
        logprob, best = rows.process(rows.log_softmax()).max(-1)
        totals = (rows.score + logprob).where(rows.live, -math.inf)[..., None]
        total, place = (totals - 0.01 * torch.arange(3, device=best.device).flip(0)).flatten(-2).topk(3)
        parent, digit = place // 3, place % 3
        token, weight = best.gather(-1, parent), (1 - 0.3 * digit)[..., None]
        digits = rows.row_state["digits"].take_along_dim(parent[..., None], -2)
        digits = digits.scatter(-1, rows.length.gather(-1, parent)[..., None], digit[..., None])
        return Branches(
            parent,
            token,
            total,
            rows.ends(parent, token),
            embedding=weight * rows.embed(token) + (1 - weight) * rows.embed((token + 1) % rows.vocab),
            embedded=digit > 0,
            row_state={"digits": digits},
            extras={"digits": digits},
        )


@dataclass(frozen=True)
class CapturedBlends(Blends):
    capturable = True

    @takes_batches
    def step(self, rows):
        return super().step(rows)


def blend(model, token, weight):
    own, other = embedded(model, [token, (token + 1) % VOCAB])
    return weight * own + (1 - weight) * other


def assert_fed(model, prompt, output, weights):
    """HF gives its tokens the same log-probabilities, if each is fed with its weight."""
    fed = [blend(model, token, weight) for token, weight in zip(output.token_ids, weights, strict=False)]
    each = [logits_after(model, prompt, fed[:i]).log_softmax(0)[token] for i, token in enumerate(output.token_ids)]
    assert output.token_logprobs == close(torch.stack(each).tolist())


def assert_blends(model, results, prompts=PROMPTS):
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.outputs) == 3, result.error
        for output in result.outputs:
            assert_fed(model, prompt, output, [WEIGHTS[digit] for digit in output.extras["digits"]])


@pytest.fixture
def no_spare_lines(monkeypatch):
    """Lines are collected and used again every few steps."""
    monkeypatch.setattr(embedding_store, "_SPARE_STEPS", 0)


@pytest.mark.parametrize("strategy", [Blends(), CapturedBlends()], ids=["step", "step_batch"])
def test_embeddings_follow_forks_and_preemptions_beside_other_requests(
    strategy, pace, small_steps, no_spare_lines, all_are_preempted
):
    all_are_preempted()
    others = [Request([5, 6], Greedy(), max_new_tokens=12), Request([7], BeamHF(2), max_new_tokens=5)]
    engine = Engine(shared(), block_size=4)
    for requests in [*others, *PROMPTS], [*PROMPTS, *others]:  # the second time, they take over each other's rows
        results = dict(zip(map(id, requests), engine.generate(requests, strategy, max_new_tokens=10), strict=True))
        assert_blends(shared(), [results[id(prompt)] for prompt in PROMPTS])
        for request in others:
            assert_right(shared(), request, results[id(request)])
        assert engine.stats.recomputed_tokens


def test_merging_siblings_with_equal_tokens_is_caught(monkeypatch, all_are_preempted):
    all_are_preempted()
    owners = recompute._owners
    monkeypatch.setattr(recompute, "_owners", lambda tokens: owners(tokens % 2**32))
    with pytest.raises(AssertionError):
        assert_blends(shared(), Engine(shared()).generate(PROMPTS, Blends(), max_new_tokens=10))


@pytest.mark.parametrize("backend", ["paged", "reference"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gemma3_text", "mistral", "opt", "t5", "bart", "marian"])
def test_an_embedding_is_what_hf_takes_as_inputs_embeds(family, backend, all_are_preempted):
    """GPT-2 ties its head, Gemma and Marian scale, OPT projects, and Mistral's window leaves tokens behind."""
    all_are_preempted()
    engine = Engine(shared(family), backend=backend, **{"block_size": 2} if backend == "paged" else {})
    results = engine.generate(PROMPTS[:1], CapturedBlends(), max_new_tokens=9, ignore_eos=True)
    assert_blends(shared(family), results, PROMPTS[:1])


@pytest.mark.parametrize("where", ["model.embed_tokens", "model.layers.0"])
def test_hooks_act_once_on_what_is_read_and_fed(where, pace, all_are_preempted):
    all_are_preempted()
    model, shapes = copy.deepcopy(shared()), set()

    def hook(module, args, output):
        shapes.add(tuple(output.shape[:2]))
        return 1.5 * output + 0.1

    model.get_submodule(where).register_forward_hook(hook)
    results = Engine(model).generate(PROMPTS, CapturedBlends(), max_new_tokens=7)
    assert {shape for shape in shapes if shape[1] > 1} == {(1, 7), (1, 3)}
    assert_blends(model, results)


def test_a_patched_model_is_fed():
    model = copy.deepcopy(shared())
    forward = model.model.norm.forward
    model.model.norm.forward = lambda states: 0.5 * forward(states)
    assert_blends(model, Engine(model).generate(PROMPTS, CapturedBlends(), max_new_tokens=5))


class Scripted(Strategy):
    """Each step is a function of the rows, whose branches are fed with the weight 0.4 if it says so."""

    def __init__(self, *steps, **bounds):
        self.steps, self.own_bounds = steps, Bounds(**{"rows": 1} | bounds)

    def bounds(self, max_new_tokens):
        return self.own_bounds

    def prepare_request(self, request, tokenizer):
        return list(self.steps)

    def step(self, rows):
        given = dict(rows.memory.pop(0))
        parent, token = (torch.tensor(given.pop(name)) for name in ("parent", "token"))
        if given.pop("fed", False):
            given["embedding"] = 0.4 * rows.embed(token) + 0.6 * rows.embed(token + 1)
        if "parked" in given:
            given["parked"] = torch.tensor(given["parked"])
        finished = torch.full(token.shape, not rows.memory)
        return Branches(parent, token, -torch.arange(len(token)).float(), finished, **given)


def step(parent, token, **more):
    return {"parent": parent, "token": token, **more}


PARKS = Scripted(
    step([0], [1]),
    step([0, 0, 0], [2, 3, 4], fed=True, parked=[False, True, True]),
    step([0, 1, 2], [5, KEEP, KEEP], fed=True, parked=[False, True, True]),
    step([0, 2], [KEEP, KEEP], parked=[True, False]),
    step([0], [6]),
    step([0], [7]),
    parked=2**40,
)
CHAINS = Scripted(
    step([0, 1, 2], [1, 2, 3], fed=True),
    step([1, 3, 2], [4, 5, 6], fed=True),
    step([1], [7]),
    step([0], [8]),
    rows=3,
    chain=3,
)
FORCES = Scripted(step([0], [1], fed=True), step([0], [2], fed=True, then=[[3, 4, 5, 6, 7]]), step([0], [8]))


@pytest.mark.parametrize("preempts", [False, True])
@pytest.mark.parametrize(
    ("strategy", "tokens", "fed"),
    [
        (PARKS, [1, 4, 6, 7], {1}),
        (CHAINS, [1, 2, 4, 5, 7, 8], {0, 1, 2, 3}),
        (FORCES, [1, 2, 3, 4, 5, 6, 7, 8], {0, 1}),
    ],
    ids=["parked", "chained", "forced"],
)
def test_parked_chained_and_forced_tokens_keep_their_embeddings(
    strategy, tokens, fed, preempts, no_spare_lines, all_are_preempted
):
    if preempts:
        all_are_preempted()
    for prompt, result in zip(PROMPTS, Engine(shared()).generate(PROMPTS, strategy), strict=True):
        assert [output.token_ids for output in result.outputs] == [tokens], result.error
        assert_fed(shared(), prompt, result.outputs[0], [0.4 if i in fed else 1.0 for i in range(len(tokens))])


class OddOnes(Strategy):
    """Greedy, and a request whose prompt has an odd length is fed zeros."""

    def bounds(self, max_new_tokens):
        return Bounds(rows=1)

    def step(self, rows):
        total, parent, token = rows.best(None, 1)
        zeros = torch.zeros(1, 32) if len(rows.prompt_ids) % 2 else None
        return Branches(parent, token, total, rows.ends(parent, token), embedding=zeros)


def test_only_a_request_that_was_fed_embeddings_is_not_known_by_its_ids():
    engine, prompts = Engine(shared(), block_size=2), [[1, 2, 3, 4, 5], [6, 7, 8, 9]]
    results = engine.generate(prompts, OddOnes(), max_new_tokens=9, keep_cache=True)
    assert [result.outputs[0].fed_embeddings for result in results] == [True, False]
    with pytest.raises(CacheError, match="fed embeddings"):
        engine.block_range("0")
    later = [Request(one.prompt_ids + one.outputs[0].token_ids, Greedy(), max_new_tokens=3) for one in results]
    continued = engine.generate(later)
    assert [result.stats.cached_tokens for result in continued] == [4, 12]
    assert_same(continued, Engine(shared(), reuse=False).generate(later))
    engine.block_range("1").close()


def test_a_running_request_has_no_range_once_it_is_fed():
    engine = Engine(shared())

    class Looks(OddOnes):
        def step(self, rows):
            engine.block_range("0").close()
            lengths.append(len(rows.path(0)))
            return super().step(rows)

    lengths = []
    with pytest.raises(CacheError, match="fed embeddings"):
        engine.generate([[1]], Looks())
    assert lengths == [0]


def test_a_program_may_end_with_a_span_that_was_fed_and_cannot_go_on_from_it():
    @program
    async def spans(node, again):
        node = await node.extend([3, 4])
        fed, *_ = await node.generate(CapturedBlends(), max_new_tokens=4)
        return await (fed if again == "from it" else fed[:2]).generate() if again else fed

    engine = Engine(shared(), block_size=2)
    (output,) = engine.generate([[1]], spans(None))[0].outputs
    (alone,) = engine.generate([[1, 3, 4]], CapturedBlends(), max_new_tokens=4)
    assert output.fed_embeddings
    assert output.token_logprobs[2:] == close(alone.outputs[0].token_logprobs)
    assert not engine.generate([[1]], spans("from before it"))[0].outputs[0].fed_embeddings
    with pytest.raises(ValueError, match="nothing can go on from its ids"):
        engine.generate([[1]], spans("from it"))


def store_of(engine):
    return engine._core.loops[0].buffers._embeddings


def test_memory_follows_the_tokens_that_rows_hold(no_spare_lines):
    engine = Engine(shared(max_position_embeddings=2**20))
    engine.generate(PROMPTS, BeamHF(2), max_new_tokens=4)
    assert store_of(engine) is None

    def twenty(ids, scores):
        return torch.full((len(ids),), ids.shape[1] > 20, device=DEVICE)

    for _ in range(5):
        (result,) = engine.generate([[1]], OddOnes(), max_new_tokens=2**19, stopping_criteria=[twenty])
        assert result.stats.longest == 20
    assert 20 <= len(store_of(engine).vectors) <= 40
    assert store_of(engine).paths.shape[1] == (8193 if DEVICE.type == "cuda" else 129)  # the least span


def test_a_strategy_with_embeddings_passes_the_check():
    report = check_strategy(CapturedBlends(), ["12 34", "3"], max_new_tokens=5)
    assert report.passed, report


def test_an_embedding_of_nan_fails_only_its_request(pace):
    spoilt = Scripted(step([0], [1], embedding=torch.full((1, 32), math.nan)), step([0], [2]))
    failed, *others = Engine(shared()).generate([Request([1], spoilt), *PROMPTS], CapturedBlends(), max_new_tokens=5)
    assert "NaN" in failed.error
    assert_blends(shared(), others)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"embedding": torch.zeros(1, 31)}, r"embedding the shape \[1, 31\], not \[1, 32\]"),
        ({"embedding": torch.zeros(1, 32, dtype=torch.int64)}, "must be floating-point"),
        ({"embedding": [0.0] * 32}, "must be a tensor"),
        ({"embedded": torch.tensor([True])}, "without Branches.embedding"),
        ({"embedding": torch.zeros(1, 32), "embedded": torch.ones(1)}, "must be torch.bool"),
    ],
)
def test_a_wrong_embedding_is_named(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Engine(shared()).generate([[1]], Scripted(step([0], [1], **given)))


def test_a_companion_is_refused():
    class Guided(OddOnes):
        def companions(self):
            return {"guide": Companion()}

    with pytest.raises(ValueError, match=r"its companions \(guide\) cannot follow"):
        Engine(shared()).generate([[1]], Guided())


def test_a_model_with_per_layer_embeddings_is_refused():
    sizes = {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8, "global_head_dim": 8}
    engine = Engine(tiny("gemma4_text", **sizes), backend="reference")
    assert engine.generate([[1]], Greedy(), max_new_tokens=2)[0].error is None
    with pytest.raises(ValueError, match=r"cannot be fed embeddings.*per-layer"):
        engine.generate([[1]], OddOnes())


def test_independent_samples_keep_their_own_embeddings():
    class Lanes(Strategy):
        def bounds(self, max_new_tokens):
            return Bounds(rows=3, outputs=3, independent=True)

        def step_batch(self, rows):
            parent, running = rows.lanes()
            token, weight = rows.argmax()[0].gather(1, parent), torch.tensor(WEIGHTS, device=DEVICE)[:, None]
            branches = Branches(parent, token, running.float().log(), rows.ends(parent, token))
            blended = weight * rows.embed(token) + (1 - weight) * rows.embed((token + 1) % VOCAB)
            return replace(branches, embedding=blended)

    (result,) = Engine(shared()).generate(PROMPTS[:1], Lanes(), max_new_tokens=5)
    for output, weight in zip(result.outputs, WEIGHTS, strict=True):
        assert_fed(shared(), PROMPTS[0], output, [weight] * 5)
