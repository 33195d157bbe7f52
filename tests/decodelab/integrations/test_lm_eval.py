"""The real harness, with its own HFLM as the reference."""

import json
import os
from pathlib import Path

import pytest

from decodelab import BeamHF, BestOfN, Engine, StochasticBeam
from tests.harness_tasks import write_tasks
from tests.models import byte_tokenizer, save_text_model, tiny
from tests.programs import best_steps
from tests.references import close

lm_eval = pytest.importorskip("lm_eval")
pytestmark = pytest.mark.extended

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from decodelab.integrations.lm_eval import DecodelabLM  # noqa: E402


def evaluated(model, folder, tasks=("sums", "words", "prose"), **arguments):
    manager = TaskManager(include_path=folder, include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **arguments)


def flat(value):
    return [leaf for one in value for leaf in flat(one)] if isinstance(value, list | tuple) else [value]


def assert_as_hflm(engine, folder, max_length=None, **arguments):
    ours = evaluated(DecodelabLM(engine, max_length=max_length), folder, **arguments)
    theirs = evaluated(HFLM(engine.model, tokenizer=engine.tokenizer, max_length=max_length), folder, **arguments)
    for task, samples in theirs["samples"].items():
        answers = [flat([sample["resps"] for sample in one]) for one in (ours["samples"][task], samples)]
        assert answers[0] == [close(one) if isinstance(one, float) else one for one in answers[1]]
        assert len(set(answers[0])) > 2
        scores = theirs["results"][task].items()
        assert ours["results"][task] == {name: close(one) if isinstance(one, float) else one for name, one in scores}


def text_engine(family="llama", **config):
    tokenizer = byte_tokenizer()
    model = tiny(family, vocab_size=len(tokenizer), eos_token_id=0, **config)
    model.generation_config.repetition_penalty = 1.3  # HFLM applies what a model ships with
    return Engine(model, tokenizer)


def asking(context, **settings):
    return Instance("generate_until", {"context": context}, (context, {"max_gen_toks": 6, **settings}), 0)


@pytest.mark.parametrize("arguments", [{}, {"apply_chat_template": True, "gen_kwargs": {"num_beams": 2}}], ids=str)
def test_all_three_kinds_of_request_get_hflms_answers(tmp_path, arguments):
    assert_as_hflm(text_engine(max_position_embeddings=512), write_tasks(tmp_path), num_fewshot=2, **arguments)


def test_long_texts_are_cut_as_hflm_cuts_them_up_to_the_models_last_position(tmp_path):
    assert_as_hflm(text_engine("gpt2", max_position_embeddings=32), write_tasks(tmp_path), num_fewshot=2)


def test_a_continuation_is_greedy_just_if_each_of_its_tokens_is():
    model = DecodelabLM(Engine(text_engine().model, byte_tokenizer()))
    (result,) = model.engine.generate([[5, 6]], BeamHF(1), max_new_tokens=4, ignore_eos=True)
    best = result.outputs[0].token_ids
    pairs = [(None, [5, 6], ids) for ids in (best, best[:1], [*best[:2], best[2] + 1, best[3]])]
    assert [greedy for _, greedy in model._loglikelihood_tokens(pairs)] == [True, True, False]


def test_a_stop_string_does_not_begin_in_the_prompt():
    model = DecodelabLM(text_engine())
    (free,) = model.generate_until([asking("ab")])
    assert model.generate_until([asking("ab", until=["b" + free[0]])]) == [free]


@pytest.mark.parametrize("strategy", [None, StochasticBeam(4), best_steps(2)], ids=["own", "search", "program"])
def test_repeats_are_different_samples_of_a_prompt_that_is_computed_once(strategy):
    model, prompt = DecodelabLM(text_engine(), strategy), "a long prompt, " * 4
    assert len(set(model.generate_until([asking(prompt, do_sample=True, temperature=2.0)] * 4))) == 4
    assert model.engine.stats.prefill_tokens < 2 * len(prompt)


def test_a_strategy_replaces_the_tasks_search_and_reads_its_document():
    def scorer(candidates):
        records.extend(one.record for one in candidates)
        return [0.0] * len(candidates)

    engine, records = text_engine(), []
    (beam,) = DecodelabLM(engine).generate_until([asking("ab", num_beams=3)])
    assert DecodelabLM(engine, BeamHF(3)).generate_until([asking("ab", do_sample=True, temperature=5.0)]) == [beam]
    DecodelabLM(engine, BestOfN(scorer)).generate_until([asking("ab")])
    assert records == [{"context": "ab"}] * 8


def test_it_is_registered_and_loads_by_name(tmp_path):
    arguments = {"model_args": f"pretrained={save_text_model(tmp_path / 'model')}", "batch_size": 4, "device": "cpu"}
    assert len(evaluated("decodelab", write_tasks(tmp_path), ["words"], **arguments)["samples"]["words"]) == 12


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"top_h": 0.5}, "top_h"), ({"tempurature": 1}, "tempurature"), ({"max_gen_toks": 99}, "leaves no room")],
)
def test_a_setting_that_it_cannot_honour_is_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DecodelabLM(text_engine(), max_length=50).generate_until([asking("ab", **settings)])


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.skipif("DECODELAB_DATA" not in os.environ, reason="DECODELAB_DATA does not name the folder with GSM8K")
def test_a_real_model_gets_hflms_answers_on_gsm8k(tmp_path):
    lines = Path(os.environ["DECODELAB_DATA"], "gsm8k_test_first300.jsonl").read_text(encoding="utf-8").splitlines()
    questions = list(map(json.loads, lines[:8]))
    texts = [{"text": one["question"]} for one in questions]
    folder = write_tasks(tmp_path, questions, texts=texts, until=["Question:", "\n\n"], max_gen_toks=48)
    assert_as_hflm(Engine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), folder, num_fewshot=2)
