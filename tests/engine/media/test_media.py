"""What holds for every kind of media: HF's outputs under any strategy and in any pool, and reuse by content."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch

from decodelab import (
    BeamHF,
    CacheError,
    ContrastiveSearch,
    Engine,
    Greedy,
    Request,
    Sampling,
    Speculative,
    program,
)
from tests import media
from tests.models import DEVICE, blurred, tiny
from tests.references import assert_matches, assert_same, close

BEAM = BeamHF(3, num_return_sequences=2)


class Case(NamedTuple):
    make: Callable[[], Any]  # the model
    processor: Callable[[], Any]
    arguments: Callable[[int], dict]  # of the request with that number
    inputs: Callable[[int], dict]  # HF's for it
    options: dict


def vectors(number):
    return torch.randn(9 + 4 * (number % 2), 32, generator=torch.Generator().manual_seed(number)).to(DEVICE)


def embeddings(family):
    return Case(
        functools.partial(tiny, family),
        lambda: None,
        lambda number: {"inputs_embeds": vectors(number)},
        lambda number: {"inputs_embeds": vectors(number)[None]},
        {"eos_token_id": [3]},
    )


def images(family, **changes):
    processor = functools.partial(media.vision_processor, family)
    return Case(
        functools.partial(media.vision_model, family, **changes),
        processor,
        lambda number: {"prompt": media.asking("What?", media.picture(number))},
        lambda number: media.vision_inputs(processor(), media.asking("What?", media.picture(number))),
        {},
    )


def heard(number):
    start = media.whisper_tokens("startoftranscript", "fr", "transcribe", "notimestamps")
    return {"inputs": media.features_of(media.sound(number)), "decoder_input_ids": torch.tensor([start]).to(DEVICE)}


CASES = {
    "llama": embeddings("llama"),
    "gemma2": embeddings("gemma2"),
    "t5": embeddings("t5"),
    "whisper": Case(
        media.whisper, media.whisper_processor, lambda n: {"audio": media.sound(n), "language": "fr"}, heard, {}
    ),
    "llava": images("llava"),
    "idefics3": images("idefics3"),
}
each_kind = pytest.mark.parametrize("name", ["llama", "t5", "whisper", "llava"])


@functools.cache
def model_of(name):
    return CASES[name].make()


@functools.cache
def expected(name, number, strategy, limit=10):
    case = CASES[name]
    return media.hf_beams(model_of(name), case.inputs(number), strategy, max_new_tokens=limit, **case.options)


def engine_for(name, model=None, **settings):
    return Engine(model or model_of(name), CASES[name].processor(), **{"block_size": 4} | settings)


def run(engine, name, numbers, strategy, **options):
    requests = [Request(**CASES[name].arguments(number)) for number in numbers]
    return engine.generate(requests, strategy, **{"max_new_tokens": 10, "seed": 0} | CASES[name].options | options)


def assert_as_hf(results, name, numbers, strategy):
    for result, number in zip(results, numbers, strict=True):
        assert_matches(result, expected(name, number, strategy))


@pytest.mark.parametrize("name", CASES)
def test_greedy_and_beams_equal_hf_in_small_chunks_and_from_the_cache(name):
    engine, numbers = engine_for(name, chunk_size=7), [0, 1, 2, 0]
    expected(name, 0, Greedy())  # HF's first pass through a CLIP tower changes its modules, which empties the cache
    for strategy in (Greedy(), BEAM):
        assert_as_hf(results := run(engine, name, numbers, strategy), name, numbers, strategy)
    assert min([result.stats.cached_tokens for result in results]) >= 8
    assert len({result.outputs[0].score for result in results}) == 3


@each_kind
def test_they_equal_hf_in_captured_steps(name, pace):
    engine = engine_for(name)
    for numbers in ([0, 1], [2, 1], [1, 0]):
        assert_as_hf(run(engine, name, numbers, BEAM), name, numbers, BEAM)


@each_kind
def test_a_preempted_request_is_computed_again_with_its_media_in_a_tight_pool(name, all_are_preempted):
    all_are_preempted()
    engine = engine_for(name, cache_tokens=64, reuse=False)
    assert_as_hf(run(engine, name, [0, 1, 2], BEAM), name, [0, 1, 2], BEAM)
    assert engine.stats.recomputed_tokens


@each_kind
def test_speculation_equals_greedy(name):
    model = model_of(name)
    draft = model if "inputs_embeds" in CASES[name].arguments(0) else blurred(model, 0.01)
    for drafter in (draft, "ngram"):
        assert_as_hf(run(engine_for(name), name, [0, 1], Speculative(drafter, 3)), name, [0, 1], Greedy())


@program
async def in_pieces(node, given=()):
    node = await node.extend(list(given))
    while not node.finished:
        (node,) = await node.generate(max_new_tokens=3)
    return node


@each_kind
@pytest.mark.parametrize("reuse", [True, False])
def test_a_programs_spans_carry_the_media(name, reuse):
    engine = engine_for(name, reuse=reuse)
    assert_as_hf(run(engine, name, [0, 1], in_pieces()), name, [0, 1], Greedy())
    (plain,) = run(engine, name, [2], Greedy(), min_new_tokens=10)
    (given,) = run(engine, name, [2], in_pieces(tuple(plain.outputs[0].token_ids[:6])), min_new_tokens=10)
    assert given.outputs[0].token_logprobs == close(plain.outputs[0].token_logprobs)


@each_kind
def test_a_hooked_model_gets_them_with_its_whole_prompts(name):
    model = CASES[name].make()
    model.get_output_embeddings().register_forward_hook(lambda *_: None)
    engine = engine_for(name, model)
    assert_as_hf(run(engine, name, [0, 1], BEAM), name, [0, 1], BEAM)
    assert_as_hf(run(engine, name, [0, 1], in_pieces()), name, [0, 1], Greedy())


def test_contrastive_search_reads_the_prompts_states_with_the_vectors():
    model, ids, strategy = model_of("llama"), [5, 1, 7, 7, 2, 9, 4], ContrastiveSearch(penalty_alpha=0.9, top_k=6)
    own = model.get_input_embeddings()(torch.tensor(ids, device=DEVICE))
    plain, fed = Engine(model).generate([ids, Request(inputs_embeds=own)], strategy, max_new_tokens=12)
    assert_same([fed], [plain])


@pytest.mark.parametrize("name", ["whisper", "llava"])
def test_the_encoder_runs_once_for_all_rows_and_for_equal_content(name):
    model = model_of(name)
    encoder = type(model.model.encoder if name == "whisper" else model.model.vision_tower)
    engine, calls = engine_for(name), []

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_call_impl" and type(frame.f_locals["self"]) is encoder:
            calls.append(1)

    def counted(numbers, **options):
        calls.clear()
        sys.setprofile(count)  # a hook or a patch would turn reuse off
        try:
            run(engine, name, numbers, Sampling(n=2), max_new_tokens=2, **options)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert [counted([0, 1, 0]), counted([1, 2])] == [2, 1]
    engine.clear_cache()
    assert counted([1]) == 1


@pytest.mark.parametrize("name", ["whisper", "llava"])
def test_features_of_old_weights_are_not_reused(name):
    model, case = CASES[name].make(), CASES[name]
    engine = engine_for(name, model)
    run(engine, name, [0], BEAM)
    with torch.no_grad():
        next((model.model.encoder if name == "whisper" else model.model.vision_tower).parameters()).add_(0.5)
    assert_matches(run(engine, name, [0], BEAM)[0], media.hf_beams(model, case.inputs(0), BEAM, max_new_tokens=10))


@each_kind
def test_other_content_under_the_same_tokens_shares_no_block_from_its_first_place_on(name, tmp_path):
    engine = engine_for(name)
    first, second = run(engine, name, [0, 2], Greedy(), keep_cache=True)
    assert first.prompt_ids == second.prompt_ids
    before = 4 if name == "llava" else 0  # the block "[use"
    assert second.stats.cached_tokens == before
    with engine.block_range("0") as one, engine.block_range("1") as other:
        assert len(set(one[None].ids) & set(other[None].ids)) == before // 4
        with pytest.raises(CacheError, match="depend on embeddings, audio or images"):
            one.export(tmp_path / "blocks")


@each_kind
def test_the_reference_backend_refuses_them_by_name(name):
    (result,) = run(Engine(model_of(name), CASES[name].processor(), backend="reference"), name, [0], Greedy())
    assert result.error.startswith('only backend="paged" takes ')
