"""`decodelab.generate(strategy=)` gives what an `Engine` gives, in HF's shapes."""

from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf

import decodelab
from decodelab import BeamHF, BeamLegacy, DiverseBeam, Engine, Greedy, Sampling, Speculative, program
from tests.models import DEVICE, byte_tokenizer, shared, tiny
from tests.programs import best_steps
from tests.strategies import BestFirst

PROMPTS = [[3, 4], [1, 2, 3, 4, 6], [9]]
LEFT = torch.tensor([[7] * (5 - len(ids)) + ids for ids in PROMPTS], device=DEVICE)
RIGHT = torch.tensor([ids + [7] * (5 - len(ids)) for ids in PROMPTS], device=DEVICE)
RULES = {"max_new_tokens": 6, "eos_token_id": 5}


@program
async def second_best_start(node):
    (_, (token, _)) = await node.next_logprobs(top=2)
    started = await node.extend([token])
    return await started.generate(BeamHF(2)) or started


@program
async def beams_and_samples(node):
    return await node.generate(BeamHF(2, num_return_sequences=2)) + await node.generate(Sampling(n=2))


def through(route, model, ids=LEFT, **arguments):
    arguments = {"attention_mask": (ids != 7).long(), "pad_token_id": 7, **RULES, **arguments}
    if route == "direct":
        return decodelab.generate(model, ids, **arguments)
    return model.generate(ids, custom_generate=decodelab.generate, **arguments)


def new_tokens(sequences, start=5):
    rows = sequences[:, start:].tolist()
    return [row[: row.index(5) + 1] if 5 in row else row for row in rows]


def of_engine(model, strategy, each=1, **options):
    results = Engine(model).generate(PROMPTS, strategy, **RULES | options)
    return [output for result in results for output in result.outputs[:each]]


@pytest.mark.parametrize("route", ["direct", "custom_generate"])
@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize(
    ("strategy", "each"),
    [
        (BeamLegacy(3, num_return_sequences=2), 2),
        (Sampling(n=3, seed=1), 3),
        (Speculative("ngram"), 1),
        (second_best_start(), 1),
    ],
    ids=["beam", "samples", "draft", "program"],
)
def test_the_rows_are_an_engines_outputs(route, family, strategy, each):
    model, (ids, start) = shared(family), (RIGHT, 1) if family == "t5" else (LEFT, 5)
    found = through(route, model, ids, strategy=strategy, return_dict_in_generate=True)
    expected = of_engine(model, strategy, each)
    assert new_tokens(found.sequences, start) == [output.token_ids for output in expected]
    assert found.sequences_scores.tolist() == pytest.approx([output.score for output in expected], abs=1e-4)


@pytest.mark.parametrize("route", ["direct", "custom_generate"])
def test_it_replaces_the_shipped_search_and_keeps_the_shipped_rules(route):
    model = tiny()
    expected = through(route, model, repetition_penalty=1.7)
    assert not torch.equal(expected, through(route, model))
    model.generation_config.update(do_sample=True, num_beams=3, num_return_sequences=2, repetition_penalty=1.7)
    assert torch.equal(through(route, model, strategy=Greedy()), expected)


@pytest.mark.parametrize("route", ["direct", "custom_generate"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_beams": 2}, "num_beams cannot be used with strategy="),
        ({"do_sample": False}, "do_sample cannot be used with strategy="),
        ({"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens cannot be used"),
        ({"guidance_scale": 2.0}, "Guidance.* which strategy= does not keep"),
        ({"logits_processor": [hf.PrefixConstrainedLogitsProcessor(lambda *_: [1], 1)]}, "depends on HF's rows"),
        ({"strategy": BeamHF}, "not its class"),
        ({"strategy": best_steps(2)}, "until needs a tokenizer: give tokenizer= .* to decodelab.generate"),
    ],
)
def test_what_would_clash_is_refused(route, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        through(route, shared(), **{"strategy": DiverseBeam(4, 2)} | arguments)


def test_a_config_of_the_callers_is_explicit_too():
    with pytest.raises(ValueError, match="num_beams cannot be used"):
        through("direct", shared(), strategy=Greedy(), generation_config=hf.GenerationConfig(num_beams=2))


def test_num_return_sequences_takes_so_many_of_the_best_or_raises():
    strategy = beams_and_samples()
    assert len(through("direct", shared(), strategy=strategy)) == 3
    found = through("direct", shared(), strategy=strategy, num_return_sequences=2)
    assert new_tokens(found) == [output.token_ids for output in of_engine(shared(), strategy, 2)]
    with pytest.raises(ValueError, match="row 0 of input_ids: Greedy has given 1 outputs, and 2 are needed"):
        through("direct", shared(), strategy=Greedy(), num_return_sequences=2)


def test_callbacks_and_hooks_act_as_under_an_engine():
    model, strategy = tiny(), BeamLegacy(3)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 0.5)
    options = {"logits_processor": [lambda ids, scores: scores.scatter(1, (ids[:, -1:] + 1) % 8, -9.0)]}
    expected = [output.token_ids for output in of_engine(model, strategy, **options)]
    assert new_tokens(through("direct", model, strategy=strategy, **options)) == expected


def test_samples_follow_torchs_seed():
    def drawn(seed):
        torch.manual_seed(seed)
        return through("direct", shared(), strategy=Sampling(n=2)).tolist()

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.parametrize(
    ("strategy", "more"),
    [
        (second_best_start(), {}),
        (BestFirst(400), {"max_new_tokens": 2}),
        (BeamLegacy(3, num_return_sequences=2), {}),
        (Sampling(n=3), {"num_return_sequences": 2}),
    ],
    ids=["program", "own", "beam", "fewer"],
)
def test_a_streamer_gets_the_returned_rows(strategy, more):
    sequences = through("direct", shared(), strategy=strategy, streamer=(streamer := mock.Mock()), **more)
    assert torch.column_stack([call.args[0] for call in streamer.put.call_args_list]).tolist() == sequences.tolist()


def test_a_pipeline_runs_a_program_that_reads_text():
    tokenizer, strategy = byte_tokenizer(), best_steps(3)
    model = tiny(vocab_size=len(tokenizer), eos_token_id=0)
    torch.manual_seed(0)
    (expected,) = Engine(model, tokenizer).generate(["Dear"], strategy, max_new_tokens=9)
    pipe = hf.pipeline("text-generation", model, tokenizer=tokenizer, device=DEVICE)
    run = partial(pipe, "Dear", custom_generate=decodelab.generate, strategy=strategy, max_new_tokens=9)
    torch.manual_seed(0)
    assert run(return_tensors=True) == [{"generated_token_ids": expected.prompt_ids + expected.outputs[0].token_ids}]
    with pytest.raises(ValueError, match=r"^temperature cannot be used with strategy="):
        run(temperature=0.5)
    with pytest.raises(ValueError, match=r"^do_sample, temperature cannot be used with strategy="):
        run(do_sample=True, temperature=0.7)  # the pipeline's own defaults

    ids = torch.tensor([expected.prompt_ids], device=DEVICE)
    search = partial(decodelab.generate, strategy=strategy, tokenizer=tokenizer)
    torch.manual_seed(0)
    assert (
        model.generate(ids, custom_generate=search, max_new_tokens=9)[0, 4:].tolist() == expected.outputs[0].token_ids
    )
