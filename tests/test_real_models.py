"""Parity on pretrained models and real text, in float32."""

import itertools
import json
import os
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import decodelab
from decodelab import BeamHF, BeamLegacy, Engine, Greedy, PhraseBan, Request, Speculative
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import checked_options
from decodelab.experiments.config.settings import DataSettings
from decodelab.experiments.data.examples import read_examples
from decodelab.experiments.parity.verdicts import Parity
from tests.models import DEVICE
from tests.references import assert_matches, assert_same, close, hf_outputs, shrinking_beam

pytestmark = pytest.mark.hub


def shipped_prompts(count):
    return [one.text for one in read_examples(DataSettings(None, None, count))]


def load(name, kind=AutoModelForCausalLM):
    model = kind.from_pretrained(name, dtype="float32", attn_implementation="eager")
    return model.to(DEVICE), AutoTokenizer.from_pretrained(name)


def as_prompts(texts, tokenizer):
    return [[{"role": "user", "content": text}] for text in texts] if tokenizer.chat_template else texts


def data_lines(name):
    folder = os.environ.get("DECODELAB_DATA")
    if not folder:
        pytest.skip(f"needs DECODELAB_DATA to name a folder with {name}")
    return Path(folder, name).read_text(encoding="utf-8").removesuffix("\n").split("\n")


def parity_for(engine, strategy, options):
    resolved = Resolver(engine.model, engine.tokenizer)(checked_options(options))
    return Parity(engine.model, strategy, resolved, engine.tokenizer)


def verdicts(parity, results):
    """How many are equal to HF, and how many differ by a near tie. Anything else fails."""
    checks = [parity.check(result) for result in results]
    assert [(check.id, check.reason) for check in checks if check.verdict not in ("equal", "near_tie")] == []
    return Counter(check.verdict for check in checks)


@pytest.mark.parametrize(
    ("name", "eos"),
    [
        ("distilbert/distilgpt2", 50256),
        pytest.param("HuggingFaceTB/SmolLM2-135M", 0, marks=pytest.mark.slow),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2),
    ],
)
def test_real_prompts_give_hfs_tokens_and_scores(name, eos):
    model, tokenizer = load(name)
    texts = [*shipped_prompts(2), "Thank you for reading. All rights reserved."]
    prompts = as_prompts(texts, tokenizer)
    strategies = [Greedy(), BeamHF(4, num_return_sequences=4), BeamHF(3, 2.0, "never", 2)]
    requests = [Request(prompt, strategy) for prompt in prompts for strategy in strategies]
    engine = Engine(model, tokenizer)

    results = engine.generate(requests, max_new_tokens=12)

    for request, result in zip(requests, results, strict=True):
        assert_matches(result, hf_outputs(model, result.prompt_ids, request.strategy, [eos], max_new_tokens=12))
    assert any(output.token_ids[-1] == eos for result in results for output in result.outputs)
    (legacy,) = engine.generate(prompts[-1:], BeamLegacy(3, 3), max_new_tokens=4)
    assert_matches(legacy, shrinking_beam(model, legacy.prompt_ids, BeamLegacy(3, 3), 4, [eos]))


def test_a_word_of_several_tokens_bare_and_one_after_a_space_is_banned_in_both_spellings():
    engine = Engine.from_pretrained("distilbert/distilgpt2")
    bare, spaced = (engine.tokenizer(form).input_ids for form in ("television", " television"))
    assert (len(bare), len(spaced)) == (2, 1)
    for spelling in (bare, spaced):
        lure = {
            "sequence_bias": {tuple(spelling[: n + 1]): 100.0 * (n + 1) for n in range(len(spelling))},
            "max_new_tokens": 4,
        }
        assert "television" in engine.generate(["I watch"], Greedy(), **lure)[0].outputs[0].text
        assert (
            "television"
            not in engine.generate(["I watch"], Greedy(), bad_words=["television"], **lure)[0].outputs[0].text
        )


REPEATING = [
    "Repeat this: red, green, blue, red, green, blue, red,",
    "Copy exactly: The tide is out. The tide is out. The tide",
    "Go on: x = x + 1; y = y + 1; x = x + 1; y =",
    "Say it again: We shall see the sea. We shall see",
]
PROCESSORS = {"repetition_penalty": 1.1, "no_repeat_ngram_size": 5, "bad_words": ["the", "is a"], "min_new_tokens": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "draft_name"),
    [
        ("openai-community/gpt2", "distilbert/distilgpt2"),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_greedy_speculation_gives_plain_greedys_tokens_and_hfs(name, draft_name):
    (model, tokenizer), (draft, _) = load(name), load(draft_name)
    prompts = as_prompts([*REPEATING, *shipped_prompts(12)], tokenizer)
    engine, found, texts = Engine(model, tokenizer), Counter(), []
    assert len(prompts) == 16

    for processors in ({}, PROCESSORS):
        options = {"max_new_tokens": 10, **processors}
        parity = parity_for(engine, Greedy(), options)
        plain = engine.generate(prompts, Greedy(), **options)
        found += verdicts(parity, plain)
        texts.append([result.outputs[0].text for result in plain])

        for drafter, branching in itertools.product([draft, "ngram"], [(), (2,)]):
            strategy = Speculative(drafter, 3, branching=branching)
            together = engine.generate(prompts, strategy, **options)
            alone = [engine.generate([prompts[i]], strategy, **options)[0] for i in (1, -1)]
            for result, expected in zip([*together, *alone], [*plain, plain[1], plain[-1]], strict=True):
                if result.outputs[0].token_ids == expected.outputs[0].token_ids:
                    assert_same([result], [expected])
                    found["as plain greedy"] += 1
                else:
                    found += verdicts(parity, [result])
            accepted, proposed = (sum(r.outputs[0].extras[key] for r in together) for key in ("accepted", "proposed"))
            assert accepted < proposed
            # Under the processors, the model may refuse every n-gram: it is a repetition.
            assert accepted > 0 or (processors and drafter == "ngram")
    assert texts[0] != texts[1]
    print(found)


@pytest.mark.slow
def test_t5_translates_wmt22_as_hfs_beam_search_does():
    lines = data_lines("generaltest2022.en-de.src.en")[:200]
    model, tokenizer = load("google-t5/t5-small", AutoModelForSeq2SeqLM)
    prompts, options = [f"translate English to German: {line}" for line in lines], {"max_new_tokens": 128}
    engine = Engine(model, tokenizer)
    found = verdicts(parity_for(engine, BeamHF(4), options), engine.generate(prompts, BeamHF(4), trace=True, **options))
    assert found.total() == 200
    print(found)


@pytest.mark.slow
def test_bart_summarises_as_hf_does_with_its_shipped_settings():
    questions = map(json.loads, data_lines("spec_bench_question.jsonl"))
    articles = sorted((one["turns"][0] for one in questions if one["category"] == "summarization"), key=len)[:3]
    model, tokenizer = load("facebook/bart-large-cnn", AutoModelForSeq2SeqLM)
    assert (model.generation_config.num_beams, model.generation_config.min_length) == (4, 56)

    def summarise(generate, texts):
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        output = generate(**inputs, return_dict_in_generate=True, output_scores=True)
        tokens = [row[row != tokenizer.pad_token_id].tolist() for row in output.sequences]
        return list(zip(tokens, output.sequences_scores.tolist(), strict=True))

    ours = summarise(partial(decodelab.generate, model), articles)
    theirs = [summarise(model.generate, [article])[0] for article in articles]
    assert ours == [(tokens, close(score)) for tokens, score in theirs]


@pytest.mark.slow
def test_no_story_holds_a_phrase_of_the_antislop_list_although_greedys_do():
    name = "slop_phrase_prob_adjustments.json"
    phrases = [phrase for phrase, _ in json.loads("\n".join(data_lines(name)))]
    engine = Engine(*load("HuggingFaceTB/SmolLM2-135M-Instruct"))
    tasks = ["Write a poetic story about a city at night.", "Describe an ancient forest in flowery prose."]
    strategies = Greedy(), PhraseBan(file=Path(os.environ["DECODELAB_DATA"], name))
    plain, banned = (engine.generate(as_prompts(tasks, engine.tokenizer), one, max_new_tokens=40) for one in strategies)

    def found(result):
        return [phrase for phrase in phrases if phrase.casefold() in result.outputs[0].text.casefold()]

    assert len(phrases) == 517
    for before, after in zip(plain, banned, strict=True):
        assert found(before)
        assert (found(after), len(after.outputs[0].token_ids)) == ([], 40)
        assert after.outputs[0].extras["backtracks"] > 0
