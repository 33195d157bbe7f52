"""A result's compute: against what the models' modules really saw, and unmoved by the batch, the pool and the cache."""

import asyncio
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from decodelab import (
    SMC,
    BeamHF,
    BestFirst,
    BestOfN,
    Bounds,
    Branches,
    Compute,
    ContrastiveDecoding,
    Engine,
    Greedy,
    Guidance,
    Request,
    Sampling,
    Speculative,
    StepBeam,
    Strategy,
    program,
)
from decodelab.engine.core import call
from decodelab.engine.models.model import PagedModel
from decodelab.engine.results.compute import Meter, charge, metered, shared_among
from decodelab.engine.results.model_size import ModelSize
from decodelab.engine.runner.runner import PagedRunner
from decodelab.engine.step.accounting import price
from decodelab.kernels.backend import TORCH
from tests.models import SEQ2SEQ, blurred, byte_tokenizer, shared, tiny

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6, 5]


def compute(model, strategy, prompt=PROMPT, **options):
    (result,) = Engine(model).generate([prompt], strategy, seed=0, **{"max_new_tokens": 7} | options)
    assert result.error is None
    return result.stats.compute


def counted(work):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gemma2", "qwen2_moe", "gpt_oss", *SEQ2SEQ[:2]])
def test_greedy_costs_what_torch_counts_in_hfs_passes_of_one_token(family):
    model = tiny(family).cpu()
    model.set_experts_implementation("eager")
    for module in model.modules():  # its product of positions and frequencies is no weight's
        if hasattr(module, "inv_freq"):
            module.forward = lambda x, *_, **__: (x.new_ones(1, 1, 4 if family == "gpt_oss" else 8),) * 2
    token, ids = torch.tensor([[1]]), torch.tensor([PROMPT])

    def decode():
        cache = None
        if family in SEQ2SEQ:
            encoded = model.get_encoder()(ids)
            for _ in range(7):
                cache = model(encoder_outputs=encoded, decoder_input_ids=token, cache=cache).past_key_values
            return
        for part in [model.base_model] * 8 + [model] * 7:
            cache = part(token, cache=cache, use_cache=True).past_key_values

    assert compute(tiny(family), Greedy()) == Compute(7, 7 + (9 if family in SEQ2SEQ else 8), counted(decode))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "opt", "phi3", "qwen3", "gemma3_text", "mixtral"])
def test_the_configs_windows_and_heads_are_those_that_the_layers_ask_for(family):
    asked = {shape.window: 4 * shape.layers * shape.heads * shape.dim for shape in PagedModel(shared(family)).shapes}
    assert ModelSize.of(shared(family)).attention == asked


def test_consecutive_tokens_cost_the_same_as_a_range_and_one_by_one():
    size = ModelSize(body=1000, head=100, attention={None: 1, 1: 3, 5: 7})
    for start, stop, offset in itertools.product(range(8), range(8, 11), range(7)):
        keys = [offset + position + 1 for position in range(start, stop)]
        wanted = Compute(2, len(keys), 200 + sum(1000 + count + 3 + 7 * min(count, 5) for count in keys))
        assert size.causal(range(start, stop), 2, 0, offset) == wanted
        assert size.causal(np.arange(start, stop), 2, 0, offset) == wanted


def test_sparse_attention_costs_its_selected_keys_and_its_index():
    assert ModelSize.of(shared("deepseek_v32")).attention == {5: 2 * 2 * 4 * (10 + 6), None: 2 * 2 * 24 * 8}


@dataclass(frozen=True)
class Inserts(Strategy):
    """Gives nine tokens after its first, while a companion follows."""

    other: object

    def companions(self):
        return {"other": self.other}

    def bounds(self, max_new_tokens):
        return Bounds(rows=1)

    def step(self, rows):
        token, parent = rows.companion("other").logits.argmax(-1), torch.tensor([0])
        then = [[2] * 9] if rows.length[0] == 0 else [[]]
        return Branches(parent, token, rows.score, rows.ends(parent, token), then=then)


def searches():
    draft, small = blurred(shared()), shared("mistral")
    return {
        "beam": BeamHF(num_beams=3),
        "parked": BestFirst(),
        "chain": Speculative(draft, 3),
        "tree": Speculative(draft, 3, Sampling(), branching=[2], adaptive=True),
        "amateur": ContrastiveDecoding(small),
        "negative": Guidance(negative_prompt=[7, 8, 9]),
        "samples": Speculative(draft, 2, Sampling(n=3)),
        "given": Inserts(small),
    }


@pytest.mark.parametrize("name", list(searches())[:6])
def test_a_search_costs_the_rows_that_its_models_were_really_given(name, monkeypatch):
    seen, score = [], PagedRunner.score

    def noting(runner, plan, batch, keep=None):
        positions = (plan["shared"][batch.request] + batch.length)[batch.live].cpu().numpy()
        rows = int((batch.live if keep is None else batch.live[keep]).sum())
        if not any(runner is other for other, _ in seen):
            seen.append((runner, runner.model.size.causal(np.arange(int(plan["shared"][0])), 0)))
        seen.append((runner, runner.model.size.causal(positions, rows)))
        return score(runner, plan, batch, keep)

    monkeypatch.setattr(PagedRunner, "score", noting)
    monkeypatch.setattr("decodelab.kernels.backend.choose", lambda _: TORCH)
    found = compute(shared(), searches()[name], max_new_tokens=6 if name == "parked" else 14, eos_token_id=4)
    assert found == sum((one for _, one in seen), Compute())
    assert found.rows > 3


@pytest.mark.parametrize("name", ["beam", "chain", "negative", "samples", "given"])
def test_it_depends_on_neither_the_batch_the_pool_nor_the_cache(name, pace):
    strategy, options = searches()[name], {"max_new_tokens": 14, "seed": 0}
    requests = [Request(PROMPT + [id] * id, id=str(id)) for id in range(4)]
    roomy, tight = Engine(shared(), block_size=4), Engine(shared(), cache_tokens=72, block_size=4)
    alone = [roomy.generate([one], strategy, **options)[0].stats.compute for one in requests]
    assert [one.stats.compute for one in tight.generate(requests, strategy, **options)] == alone
    assert len(set(alone)) == 4


def test_given_tokens_cost_what_chosen_ones_do_in_both_models():
    other = shared("mistral")
    each = [compute(model, Greedy(), max_new_tokens=14) for model in (shared(), other)]
    assert compute(shared(), Inserts(other), max_new_tokens=14) == each[0] + each[1]


def test_samples_share_their_prompt_and_first_row_whether_or_not_they_run_apart():
    strategy = Guidance(base=Sampling(n=3), negative_prompt=PROMPT)
    apart = compute(shared(), strategy)
    assert (apart.rows, apart.tokens) == (2 * (1 + 3 * 6), 2 * (9 + 3 * 6))
    assert compute(shared(), strategy, logits_processor=[lambda _, scores: scores]) == apart


def test_tokens_that_are_paid_for_cost_nothing(monkeypatch):
    whole = compute(shared(), Greedy(), max_new_tokens=7)
    first = compute(shared(), Greedy(), max_new_tokens=3)
    monkeypatch.setattr(call, "price", lambda request, jobs, _: price(request, jobs, paid=len(request.prompt)))
    assert first + compute(shared(), Greedy(), PROMPT + [0] * 3, max_new_tokens=4) == whole


@program
async def in_spans(node, strategy, wasted=False):
    while not node.finished:
        if wasted:
            await node.generate(strategy, max_new_tokens=2)
        (node,) = await node.generate(strategy, max_new_tokens=2)
    return node


@pytest.mark.parametrize(
    ("family", "strategy"), [("mistral", Greedy()), ("t5", Greedy()), ("llama", Guidance(negative_prompt=[7, 8, 9]))]
)
def test_a_program_of_spans_costs_what_one_go_does_and_its_discarded_branches_count(family, strategy):
    whole, prompts = (compute(shared(family), strategy, max_new_tokens=size) for size in (7, 1))
    assert compute(shared(family), in_spans(strategy)) == whole
    wasteful = compute(shared(family), in_spans(strategy, wasted=True))
    assert (wasteful.rows, wasteful.tokens) == (2 * whole.rows, 2 * whole.tokens - prompts.tokens + prompts.rows)


def test_a_span_that_is_cancelled_costs_what_it_had_computed():
    @program
    async def impatient(node):
        slow = asyncio.create_task(node.generate(Sampling()))
        (quick,) = await node.generate(max_new_tokens=5)
        slow.cancel()
        return quick

    assert 5 + 5 <= compute(shared(), impatient(), max_new_tokens=40).rows <= 5 + 7


def test_a_request_that_never_ran_costs_nothing():
    assert Engine(shared()).generate([[]], Greedy())[0].stats.compute == Compute()


def test_each_scored_continuation_costs_what_generating_it_would():
    engine = Engine(shared())
    with metered() as meter:
        results = engine.score([PROMPT, PROMPT, PROMPT], [[2] * 7, [3] * 2, [[2] * 7, [3] * 7]])
    costs = [result.stats.compute for result in results]
    assert costs == [compute(shared(), Sampling(n=n), max_new_tokens=size) for n, size in [(1, 7), (1, 2), (2, 7)]]
    assert meter.total == sum(costs, Compute())


def text_model(seed=0, **changes):
    return shared(seed=seed, vocab_size=257, **changes)


def judged(judge, how):
    """A scorer that calls an engine, in one of the ways that can be traced to the candidates."""

    def scorer(candidates):
        prompts = [one.prompt for one in candidates]
        if how == "score":
            results = judge.score(prompts, [one.token_ids for one in candidates])
        else:
            results = [judge.generate([prompt], Greedy(), max_new_tokens=2)[0] for prompt in prompts]
        for one, result in zip(candidates, results, strict=True):
            scorer.spent[one.prompt] = scorer.spent.get(one.prompt, Compute()) + result.stats.compute
        return [0.0] * len(candidates)

    scorer.spent = {}
    return scorer


@pytest.mark.parametrize("how", ["score", "one by one"])
@pytest.mark.parametrize("search", [lambda f: SMC(f, n=2), lambda f: BestOfN(f, base=Sampling(n=2)), StepBeam])
def test_a_scorers_calls_go_to_the_request_that_they_were_for(search, how, pace):
    engine, prompts = Engine(text_model(), byte_tokenizer()), ["a", "a longer prompt"]
    scorer = judged(Engine(text_model(1, num_hidden_layers=1), byte_tokenizer()), how)
    free = engine.generate(prompts, search(lambda asked: [0.0] * len(asked)), max_new_tokens=3, seed=0)
    with metered() as meter:
        results = engine.generate(prompts, search(scorer), max_new_tokens=3, seed=0)
    for prompt, result, plain in zip(prompts, results, free, strict=True):
        assert result.stats.compute == plain.stats.compute + scorer.spent[prompt]
    assert meter.total == results[0].stats.compute + results[1].stats.compute


@dataclass(frozen=True)
class Charges(Strategy):
    def bounds(self, max_new_tokens):
        return Bounds(rows=1)

    def prepare_request(self, request, tokenizer):
        charge(Compute(rows=1000))

    def step(self, rows):
        charge(*[Compute(rows=100)] * rows.request.record["calls"])
        parent = torch.tensor([0])
        return Branches(parent, parent, rows.score, rows.ends(parent, parent))


def test_work_in_a_step_goes_to_its_request_and_not_to_the_caller_that_takes_the_step():
    engine = Engine(shared())

    def processor(_, scores):
        charge(Compute(rows=10))
        return scores

    async def caller(prompts, strategy, **options):
        with metered() as meter:
            results = await engine.agenerate(prompts, strategy, max_new_tokens=3, **options)
        return [result.stats.compute.rows for result in results], meter.total.rows

    async def all_three():
        requests = [Request(PROMPT, record={"calls": calls}) for calls in (2, 0)]
        return await asyncio.gather(
            caller([PROMPT], Greedy()),
            caller(requests, Charges()),
            caller([PROMPT] * 2, Greedy(), logits_processor=[processor]),
        )

    assert asyncio.run(all_three()) == [([3], 3), ([1603, 1003], 2606), ([33, 33], 66)]


def test_work_that_cannot_be_matched_to_the_inputs_is_split_evenly_and_adds_up():
    first, second = Meter(), Meter()
    with shared_among([first, first, second]):
        charge(Compute(3, 4, 300), Compute(0, 0, 2))
    assert (first.total, second.total) == (Compute(2, 2, 201), Compute(1, 2, 101))
