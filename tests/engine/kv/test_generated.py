"""A later prompt reuses the tokens that an earlier request generated."""

import pytest
import torch

from decodelab import BeamHF, Engine, Greedy, Sampling, Speculative
from tests.models import shared, tiny
from tests.references import assert_same
from tests.strategies import BestFirst, Interjecting

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]


def follow_up(engine, prompts, **options):
    """How many tokens each of `prompts` reuses. The outputs are those of an engine that reuses nothing."""
    results = engine.generate(prompts, BeamHF(2), max_new_tokens=4, **options)
    assert_same(results, Engine(engine.model, reuse=False).generate(prompts, BeamHF(2), max_new_tokens=4, **options))
    return [result.stats.cached_tokens for result in results]


@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral", "deepseek_v32"])
@pytest.mark.parametrize(
    "strategy", [Greedy(), Sampling(n=3), Speculative("ngram", 3)], ids=lambda one: type(one).__name__
)
@pytest.mark.parametrize("length", [1, 9, 11])
def test_a_follow_up_reuses_all_whole_blocks(family, strategy, length):
    engine = Engine(shared(family), block_size=4)
    (first,) = engine.generate([PROMPT[:length]], strategy, seed=0, max_new_tokens=30)
    prompts = [first.prompt_ids + output.token_ids + [7, 7, 7] for output in first.outputs]
    assert follow_up(engine, prompts) == [(length + 29) // 4 * 4] * len(prompts)


def test_each_turn_of_a_conversation_computes_only_what_is_new(pace):
    engine, prompt = Engine(shared(), block_size=4), PROMPT
    for turn in range(4):
        (result,) = engine.generate([prompt], Greedy(), max_new_tokens=20)
        assert_same([result], Engine(shared(), reuse=False).generate([prompt], Greedy(), max_new_tokens=20))
        assert not turn or engine.stats.prefill_tokens <= 3 + 3
        prompt = prompt + result.outputs[0].token_ids + [7, 8, 9]


@pytest.mark.parametrize("strategy", [BeamHF(4, num_return_sequences=4), Interjecting(), BestFirst(60)], ids=repr)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_searchs_outputs_are_reused_as_far_as_their_slots_were_not_taken_again(strategy, family):
    engine = Engine(shared(family), block_size=2)
    limit = 3 if isinstance(strategy, BestFirst) else 25
    (first,) = engine.generate([PROMPT], strategy, max_new_tokens=limit, eos_token_id=2, min_new_tokens=limit // 2)
    assert max(follow_up(engine, [PROMPT + output.token_ids + [7] for output in first.outputs])) > len(PROMPT)


def test_a_prompt_that_leaves_the_output_reuses_it_up_to_there():
    engine = Engine(shared(), block_size=4)
    (first,) = engine.generate([PROMPT], Greedy(), max_new_tokens=30)
    whole = PROMPT + first.outputs[0].token_ids
    assert follow_up(engine, [[*whole[:22], (whole[22] + 1) % 19, *whole[23:]]]) == [20]
    assert follow_up(engine, [whole]) == [40]


def test_a_pool_with_no_room_for_a_copy_reuses_them_all_the_same():
    engine = Engine(shared(), cache_tokens=56, block_size=4)
    (first,) = engine.generate([PROMPT], Greedy(), max_new_tokens=30)
    assert follow_up(engine, [PROMPT + first.outputs[0].token_ids]) == [40]


def test_a_tight_sliding_pool_keeps_no_keys_for_later():
    (result,) = Engine(shared("mistral"), cache_tokens=48).generate([PROMPT * 4], Greedy(), max_new_tokens=100)
    assert result.error is None


def test_evicted_and_cleared_tokens_are_not_reused():
    engine = Engine(shared(), cache_tokens=64, block_size=4)
    for forget in engine.clear_cache, lambda: engine.generate([[0] * 40], Greedy(), max_new_tokens=12):
        (first,) = engine.generate([PROMPT], Greedy(), max_new_tokens=30)
        forget()
        assert follow_up(engine, [PROMPT + first.outputs[0].token_ids])[0] < 20


@pytest.mark.parametrize("noticed", [False, True], ids=["after the stream", "within the stream"])
def test_tokens_generated_across_a_change_of_weights_are_not_reused(noticed):
    model = tiny()
    engine, weight = Engine(model, block_size=4), model.model.layers[0].self_attn.v_proj.weight
    stream = engine.stream([PROMPT], Greedy(), max_new_tokens=30)
    next(stream)
    with torch.no_grad():
        weight.mul_(2)
        if noticed:
            engine.generate([PROMPT], Greedy())
            next(stream)
            weight.div_(2)
            engine.generate([[0] * 9], Greedy())
    output = list(stream)[-1].result.outputs[0]
    assert follow_up(engine, [PROMPT + output.token_ids]) == [0]


def test_a_range_of_a_kept_request_takes_its_tokens_from_the_cache():
    engine, passes = Engine(model := tiny(), block_size=4), []
    engine.generate([PROMPT[:9]], Greedy(), max_new_tokens=24, keep_cache=True)
    runner = engine._core.runner
    prefill = runner.prefill
    runner.prefill = lambda plan, *more: passes.append(len(plan["tokens"])) or prefill(plan, *more)
    with engine.block_range("0") as blocks:
        fresh = Engine(model, block_size=4)
        fresh.generate([blocks.token_ids], Greedy(), max_new_tokens=1, keep_cache=True)
        for ours, theirs in zip(list(blocks[None])[:8], fresh.block_range("0")[None], strict=False):
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert passes == [1]


def test_idle_tokens_do_not_make_the_pool_grow_when_ranges_are_taken(small_steps):
    engine, sizes = Engine(shared(), block_size=4), []
    for turn in range(12):
        engine.generate([[turn, *PROMPT]], Greedy(), max_new_tokens=20, keep_cache=True)
        engine.block_range("0").close()
        sizes.append(engine.stats.cache_tokens)
    assert sizes[-1] == sizes[2]
