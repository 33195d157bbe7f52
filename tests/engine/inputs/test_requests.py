import numpy as np
import pytest
import torch

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Request, Sampling
from tests.models import VOCAB, byte_tokenizer, save_text_model, scripted_model, shared, spoiled, table_model, tiny
from tests.references import assert_matches, assert_right, hf_outputs

every_strategy = pytest.mark.parametrize(
    "strategy", [Greedy(), BeamHF(2, length_penalty=0.0), BeamLegacy(2), Sampling(top_p=0.5)], ids=repr
)


def best(model, strategy, **options):
    output = Engine(model).generate([[1]], strategy, max_new_tokens=3, **options)[0].outputs[0]
    return output.token_ids, output.finish_reason


@every_strategy
@pytest.mark.parametrize("where", ["config", "generation_config", "argument", "nowhere"])
def test_zero_is_an_eos_id_like_any_other(strategy, where):
    model = scripted_model([5, 0, 7])
    if where.endswith("config"):
        getattr(model, where).eos_token_id = 0
    options = {"eos_token_id": 0} if where == "argument" else {}
    assert best(model, strategy, **options) == (([5, 0, 7], "length") if where == "nowhere" else ([5, 0], "eos"))


@every_strategy
@pytest.mark.parametrize("last", [0, 2, 3])
def test_eos_ids_are_the_union_of_both_configs_unless_the_caller_gives_any(strategy, last):
    model = scripted_model([5, last, 7])
    model.config.eos_token_id, model.generation_config.eos_token_id = 0, [2, 3]
    assert best(model, strategy) == ([5, last], "eos")
    assert best(model, strategy, eos_token_id=7) == ([5, last, 7], "eos")
    for off in {"eos_token_id": None}, {"eos_token_id": []}, {"ignore_eos": True}:
        assert best(model, strategy, **off) == ([5, last, 7], "length")


@pytest.mark.parametrize("strategy", [Greedy(), BeamHF(3)], ids=repr)
def test_the_models_forced_tokens_apply_as_in_hf(strategy, pace):
    model = tiny()
    model.generation_config.update(forced_bos_token_id=4, forced_eos_token_id=9)
    prompts, options = [[1], [1, 2]], {"max_new_tokens": 6, "min_new_tokens": 6, "eos_token_id": [9]}
    results = Engine(model).generate(prompts, strategy, **options)
    assert results[0].outputs[0].token_ids[::5] == [4, 9]
    for prompt, result in zip(prompts, results, strict=True):
        assert_matches(result, hf_outputs(model, prompt, strategy, **options))


def test_a_list_of_forced_last_tokens_leaves_each_as_a_choice(pace):
    model = tiny()
    model.generation_config.forced_eos_token_id = [9, 4]
    engine, options = Engine(model), {"max_new_tokens": 4}
    lists = [{}, {"forced_eos_token_id": 7}, {"forced_eos_token_id": None}, {"forced_eos_token_id": [8, 6, 5]}]
    results = engine.generate([Request([1, 2], Greedy(), **own) for own in lists], **options)
    for own, result in zip(lists, results, strict=True):
        assert_matches(result, hf_outputs(model, [1, 2], Greedy(), **options, **own))
    (sampled,) = engine.generate([[1, 2]], Sampling(n=32), seed=0, **options)
    assert {output.token_ids[-1] for output in sampled.outputs} == {4, 9}


def test_the_models_other_settings_do_not_apply():
    model = tiny()
    model.generation_config.update(repetition_penalty=5.0, max_new_tokens=2, num_beams=3)
    request = Request([1, 2], Greedy(), max_new_tokens=20)
    assert_right(shared(), request, Engine(model).generate([[1, 2]], Greedy())[0])


def test_a_requests_own_settings_win_over_the_calls():
    requests = [Request([1], max_new_tokens=2, id="mine"), Request([1], BeamHF(2, num_return_sequences=2)), [1]]
    results = Engine(shared()).generate(requests, Greedy(), max_new_tokens=5)
    assert [(r.id, [len(o.token_ids) for o in r.outputs]) for r in results] == [
        ("mine", [2]),
        ("1", [5, 5]),
        ("2", [5]),
    ]


def test_text_ids_and_chat_messages_are_prompts(tmp_path):
    engine = Engine.from_pretrained(save_text_model(tmp_path))
    ids = engine.tokenizer("[user]héllo[bot]")["input_ids"]
    prompts = ["[user]héllo[bot]", [{"role": "user", "content": "héllo"}], ids, np.array(ids), torch.tensor(ids)]
    results = engine.generate(prompts, Greedy(), ignore_eos=True)
    assert all(result.prompt_ids == ids for result in results)
    assert {r.outputs[0].text for r in results} == {engine.tokenizer.decode(results[0].outputs[0].token_ids, True)}
    assert engine.generate([], Greedy()) == []


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "the prompt is empty"),
        ("", {}, "the prompt is empty"),
        ("\ud800", {}, "cannot be tokenised"),
        ([1, VOCAB], {}, f"token id {VOCAB}, outside the vocabulary (0 to {VOCAB - 1})"),
        ([-1], {}, "token id -1, outside the vocabulary"),
        ([2**70], {}, "outside the vocabulary"),
        ([1] * 257, {}, "the prompt's 257 tokens exceed the model's context of 256"),
        ([1] * 256, {}, "256 tokens leave no room for a new one in the model's context of 256"),
        ([1] * 200, {}, "needs 224 tokens of cache, and the whole pool holds 128"),
    ],
)
def test_a_fault_in_one_prompt_fails_that_request_alone(prompt, options, message):
    model, healthy, seen = shared(), Request([1, 2], BeamHF(2), max_new_tokens=5), []
    engine = Engine(model, byte_tokenizer(), cache_tokens=128)
    bad, good = engine.generate([Request(prompt, BeamHF(2), **options), healthy], on_result=seen.append)
    assert message in bad.error
    assert bad.outputs == []
    assert seen == [bad, good]
    assert_right(model, healthy, good)


def test_a_request_may_fill_the_context(pace):
    model, request = shared("gpt2"), Request([1] * 250, BeamHF(2), max_new_tokens=6)
    assert_right(model, request, Engine(model).generate([request])[0])


@pytest.mark.parametrize("strategy", [BeamLegacy(10**10), Sampling(10**10)], ids=["rows", "samples"])
def test_a_width_beyond_any_memory_is_refused(strategy):
    (result,) = Engine(shared()).generate([[1]], strategy)
    assert "the free memory cannot hold" in result.error


@every_strategy
def test_a_request_with_every_token_banned_fails_with_the_cause(strategy):
    model = table_model(3, {(1, ...): [1.0, 0.0, 0.0]})
    bad, good = Engine(model).generate([Request([1], min_new_tokens=2), [1]], strategy, eos_token_id=0)
    assert "every continuation was banned" in bad.error
    assert good.outputs[0].token_ids[-1] == 0


@every_strategy
def test_nan_fails_its_request_and_does_not_linger_in_the_pool(strategy, pace):
    model = spoiled(tiny(vocab_size=VOCAB + 1), VOCAB)
    healthy = [Request([1] * n, strategy, max_new_tokens=6, min_new_tokens=6, eos_token_id=[VOCAB]) for n in (3, 35)]
    engine = Engine(model)
    for _ in range(2):
        bad, *good = engine.generate([Request([VOCAB] * 40, strategy), *healthy])
        assert "NaN" in bad.error
        for request, result in zip(healthy * 2, good + engine.generate(healthy), strict=True):
            assert result.error is None
            if not isinstance(strategy, Sampling):
                assert_right(model, request, result)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: e.generate([[1]], Greedy(), max_new_token=3), TypeError, "'max_new_token'.*mean max_new_tokens"),
        (lambda e: e.generate([[1]], Greedy(), num_beams=3), TypeError, "unknown option 'num_beams'"),
        (lambda e: Request([1], temperature=2), TypeError, "unknown option 'temperature'"),
        (lambda e: e.generate([[1]], Greedy(), max_new_tokens=0), ValueError, "max_new_tokens.*at least 1"),
        (lambda e: e.generate([[1]], Greedy(), max_new_tokens="3"), TypeError, "max_new_tokens"),
        (lambda e: e.generate([[1]], Greedy(), min_new_tokens=21), ValueError, "exceeds max_new_tokens"),
        (lambda e: e.generate([[1]], Greedy(), eos_token_id=VOCAB), ValueError, "eos_token_id.*from 0 to 18"),
        (lambda e: e.generate([[1]], Greedy(), eos_token_id=[-1]), ValueError, "eos_token_id"),
        (lambda e: e.generate([[1]], Greedy(), seed=-1), ValueError, "seed"),
        (lambda e: e.generate([[1]]), TypeError, "strategy must be a Strategy"),
        (lambda e: e.generate([[1]], Greedy), TypeError, "strategy must be a Strategy"),
        (lambda e: e.generate([1, 2], Greedy()), TypeError, "each prompt must be"),
        (lambda e: e.generate([[1.0]], Greedy()), TypeError, "each prompt must be"),
        (lambda e: e.generate(None, Greedy()), TypeError, "prompts must be a list"),
        (lambda e: e.generate(["Hi"], Greedy()), ValueError, "needs a tokenizer"),
        (lambda e: e.generate([Request([1], id="1"), [2]], Greedy()), ValueError, "2 requests have the id '1'"),
        (lambda e: Engine(e.model, block_size=0), ValueError, "block_size"),
        (lambda e: Engine(e.model, cache_tokens=3), ValueError, "cache_tokens.*at least 16"),
        (lambda e: Engine(e.model, cache_tokens=10**13), ValueError, "does not fit"),
        (lambda e: e.generate([[1]], BeamHF(2, 40.0)), ValueError, "length_penalty=40.0 overflows"),
        (lambda e: (e.close(), e.generate([[1]], Greedy())), RuntimeError, "closed"),
    ],
)
def test_a_wrong_argument_raises_before_any_work(call, error, message):
    engine = Engine(shared())
    with pytest.raises(error, match=message):
        call(engine)
    assert engine.stats.steps == 0
