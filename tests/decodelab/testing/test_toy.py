import itertools
import math

import pytest
import torch

from decodelab import BeamHF, BeamLegacy, Bounds, Branches, Engine, Greedy, Speculative, Strategy, toy_model
from tests.models import DEVICE

GARDEN = {
    "the": {"old": 0.6, "young": 0.4},
    "old": {"man": 0.55, "boat": 0.45},
    "young": {"man": 1},
}
NESTED = {
    "": {"a": 0.5, "b": 0.25, "c": 0.25},
    "a": {"a": 0.1, "b": 0.9},
    "a a": {"c": 0.7, "<eos>": 0.3},
    "b a a": {"b": 0.2, "c": 0.8},
    "c b c": {"a": 1},  # of which no ending is a context
}


def engine_for(table, **settings):
    model, tokenizer = toy_model(table)
    return Engine(model.to(DEVICE), tokenizer, **settings)


def test_a_case_worked_by_hand_and_nothing_impossible():
    engine = engine_for(GARDEN)
    (greedy,) = engine.generate("the", Greedy())[0].outputs
    assert (greedy.text, greedy.finish_reason) == ("old man", "eos")
    beams = engine.generate("the", BeamLegacy(5, 5))[0].outputs
    assert [beam.text for beam in beams] == ["young man", "old man", "old boat"]
    assert [math.exp(beam.logprob) for beam in beams] == pytest.approx([0.4, 0.33, 0.27], rel=1e-5)


@pytest.mark.parametrize("backend", ["paged", "reference"])
def test_the_longest_context_that_fits_decides(backend):
    engine = engine_for(NESTED, backend=backend)
    texts = [" ".join(words) for n in (1, 2, 3) for words in itertools.product("abc", repeat=n)]
    texts += ["zebra a", "c " * 250 + "b a a"]
    for text, result in zip(texts, engine.generate(texts, Greedy(), max_new_tokens=1, logprobs=5), strict=True):
        context = max((c for c in NESTED if not c or f" {text}".endswith(f" {c}")), key=len)
        top = {engine.tokenizer.decode([id]): math.exp(value) for id, value in result.outputs[0].details[0].top}
        assert top == pytest.approx(NESTED[context], rel=1e-5), text


def test_hf_runs_it_and_one_toy_drafts_for_another():
    engine = engine_for(NESTED)
    (ours,) = engine.generate("b a", BeamHF(2), max_new_tokens=6)[0].outputs
    prompt = engine.tokenizer("b a", return_tensors="pt").to(DEVICE)
    theirs = engine.model.generate(**prompt, num_beams=2, max_new_tokens=6, pad_token_id=0)
    assert theirs[0, 2:].tolist() == ours.token_ids

    draft = toy_model({"": {"c": 0, "b": 0.6, "a": 0.4}})[0].to(DEVICE)
    (output,) = engine.generate("c", Speculative(draft, 2), max_new_tokens=6)[0].outputs
    assert output.text == "a b a b a b"
    assert output.extras["accepted"] > 0


def test_its_last_hidden_state_gives_its_logits():
    class ThroughTheHead(Strategy):
        def bounds(self, max_new_tokens):
            return Bounds(rows=1, reads_hidden=True)

        def step(self, rows):
            total, parent, token = rows.best(rows.head(rows.hidden(-1)), 1)
            return Branches(parent, token, total, rows.ends(parent, token))

    assert engine_for(GARDEN).generate("the", ThroughTheHead())[0].outputs[0].text == "old man"


def test_making_one_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    toy_model(GARDEN)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([0.5, 0.5], "must map each context"),
        ({("a",): {"b": 1}}, "must map text"),
        ({"a": {"b": 0.5, "c": 0.4}}, "after 'a' add up to 0.9, not 1"),
        ({"a": {"b": 1.5, "c": -0.5}}, "probability of 'b' after 'a' must be from 0 to 1"),
        ({"a": {"b c": 1}}, "one word without spaces"),
        ({"a b": {"c": 1}, "a  b": {"c": 1}}, "context 'a b' twice"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        toy_model(table)
