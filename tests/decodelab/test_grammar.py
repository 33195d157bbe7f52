import functools
import gc
import json
import random
import re
import sys

import jsonschema
import pytest
import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from decodelab import (
    BeamHF,
    BeamLegacy,
    Engine,
    Greedy,
    JsonSchema,
    Regex,
    Request,
    Sampling,
    Speculative,
    generate,
    toy_model,
)
from decodelab import grammar as grammars
from tests.models import DEVICE, blurred, shared

llguidance = pytest.importorskip("llguidance", reason="needs the extra [grammar]")

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["é", "no", None]}, "n": {"type": "integer", "minimum": 0, "maximum": 40}},
    "required": ["a", "n"],
    "additionalProperties": False,
}
PATTERN = r"(no|on|é){1,3}-[0-9]{1,2}"
PROMPTS = ["no on no", "1"]


@functools.cache
def tokenizer():
    """Bytes, and some longer tokens that reach across the parts of a grammar."""
    merges = [("n", "o"), ("o", "n"), ("{", '"'), ('"', ":"), ('"', ","), ("1", "}"), ("no", "-")]
    pieces = ["<end>", "<other>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<other>")


@functools.cache
def engine(vocab=320):
    """By default the model has 55 tokens more than the tokenizer."""
    return Engine(shared(vocab_size=vocab, eos_token_id=0), tokenizer())


def outputs(strategy, grammar, vocab=320, **options):
    options = {"max_new_tokens": 24, "seed": 0, "logits_processor": [grammar]} | options
    results = engine(vocab).generate(PROMPTS, strategy, **options)
    assert [result.error for result in results] == [None, None]
    return [output for result in results for output in result.outputs]


@pytest.mark.parametrize("strategy", [Sampling(n=4), BeamHF(4, num_return_sequences=4), BeamLegacy(4, 4)], ids=repr)
def test_every_output_validates(strategy):
    documents, lines = outputs(strategy, JsonSchema(SCHEMA)), outputs(strategy, Regex(PATTERN))
    assert {output.finish_reason for output in documents + lines} == {"eos"}
    for output in documents:
        jsonschema.validate(json.loads(output.text), SCHEMA)
    assert all(re.fullmatch(PATTERN, output.text) for output in lines)
    assert min(len({output.text for output in found}) for found in (documents, lines)) > 2
    assert max(token for output in documents + lines for token in output.token_ids) < len(tokenizer())


def test_a_wide_beam_finds_the_whole_language():
    found = outputs(BeamLegacy(16, 16), Regex("[ab]{1,2}|é"))
    assert {output.text for output in found} == {"a", "b", "aa", "ab", "ba", "bb", "é"}


@pytest.mark.parametrize(
    ("draft", "branching", "base"),
    [("model", (), Greedy()), ("model", (3, 2), Greedy()), ("ngram", (), Sampling(n=2))],
    ids=["chain", "tree", "sampled"],
)
def test_speculation_gives_the_tokens_of_plain_decoding(draft, branching, base):
    draft = blurred(engine().model) if draft == "model" else draft
    grammar = JsonSchema(SCHEMA) if isinstance(base, Greedy) else Regex("(no |on ){5}[0-9]")
    fast = outputs(Speculative(draft, 3, base, branching=branching), grammar)
    assert [output.token_ids for output in fast] == [output.token_ids for output in outputs(base, grammar)]
    assert sum(output.extras["accepted"] for output in fast) > 0


def test_a_sampled_draft_tree_stays_inside():
    strategy = Speculative(blurred(engine().model), 2, Sampling(n=2), branching=[2])
    assert all(re.fullmatch(PATTERN, output.text) for output in outputs(strategy, Regex(PATTERN)))


@pytest.mark.parametrize("eos", [1, 300], ids=["another special token", "one that the tokenizer lacks"])
def test_the_request_s_own_eos_ends_it_and_only_when_it_is_complete(eos):
    found = outputs(Sampling(n=3), Regex("[ab]{3}"), eos_token_id=eos, sequence_bias={(eos,): 50.0, (0,): 50.0})
    assert {(len(output.token_ids), output.token_ids[-1]) for output in found} == {(4, eos)}


def test_a_model_with_fewer_tokens_than_the_tokenizer():
    (result,) = engine(200).generate([[5, 6]], Greedy(), logits_processor=[Regex("[0-9]{2}")])
    assert re.fullmatch("[0-9]{2}", result.outputs[0].text)


def test_requests_have_their_own_grammars_and_a_dead_end_fails_one():
    grammars = {"a": Regex("a+b"), "nothing": Regex(r"[^\s\S]"), "digit": Regex("[0-9]")}
    requests = [Request("no", id=id, logits_processor=[grammar]) for id, grammar in grammars.items()]
    short, nothing, digit = engine().generate(requests, Greedy(), max_new_tokens=2, bad_words=["b"])
    assert (short.outputs[0].text, short.outputs[0].finish_reason) == ("aa", "length")
    assert "every continuation was banned" in nothing.error
    assert digit.outputs[0].text.isdigit()


def test_a_schema_may_be_text_or_a_file_and_may_choose_its_whitespace(tmp_path):
    schema = {"const": {"a": [1, 2]}}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema))
    for given in (json.dumps(schema), path, str(path)):
        assert outputs(Greedy(), JsonSchema(given))[0].text == '{"a": [1, 2]}'
    compact = JsonSchema(schema | {"x-guidance": {"item_separator": ",", "key_separator": ":"}})
    assert outputs(Greedy(), compact)[0].text == '{"a":[1,2]}'


@pytest.mark.parametrize(
    ("kind", "given", "reason"),
    [
        (JsonSchema, {"type": "wrong"}, "Invalid type: wrong"),
        (JsonSchema, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (JsonSchema, {"type": "integer", "minimum": 5, "maximum": 2}, "Unsatisfiable"),
        (JsonSchema, "{'type': 'string'}", "not valid JSON.*line 1 column 2"),
        (JsonSchema, {"enum": {1, 2}}, "not valid JSON.*set"),
        (JsonSchema, "missing.json", "nor a file.*missing.json"),
        (JsonSchema, 3, "schema must be a mapping"),
        (Regex, "(a", "unclosed group"),
        (Regex, "a(?=b)", "look-ahead"),
        (Regex, 3, "pattern must be a string"),
    ],
)
def test_a_bad_grammar_is_refused_with_the_reason(kind, given, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        kind(given)


def test_a_limit_of_llguidance_is_not_taken_for_a_dead_end(monkeypatch):
    grammar, limits = Regex("(a|b)*a(a|b){9}"), llguidance.LLParserLimits(max_lexer_states=12)
    monkeypatch.setattr(llguidance, "LLMatcher", functools.partial(llguidance.LLMatcher, limits=limits))
    with pytest.raises(ValueError, match=r"llguidance gave up on the regular expression: .*states"):
        outputs(Sampling(n=2), grammar)


def test_what_a_grammar_needs_is_named(monkeypatch):
    grammar = [Regex("a")]
    with pytest.raises(ValueError, match="Regex needs an EOS"):
        engine().generate("a", Greedy(), logits_processor=grammar, ignore_eos=True)
    with pytest.raises(ValueError, match="Regex needs a tokenizer"):
        Engine(engine().model).generate([[1]], Greedy(), logits_processor=grammar)
    with pytest.raises(ValueError, match="llguidance cannot read this tokenizer"):
        Engine(*toy_model({"a": {"a": 1}})).generate("a", Greedy(), logits_processor=grammar)
    monkeypatch.setitem(sys.modules, "llguidance.hf", None)
    with pytest.raises(ImportError, match=r"extra \[grammar\]"):
        Regex("a")


@pytest.mark.parametrize("grammar", [JsonSchema(SCHEMA), Regex(PATTERN)], ids=["schema", "pattern"])
def test_a_state_allows_what_a_fresh_matcher_does_whatever_has_gone_on_from_it(grammar):
    ready, rng = grammar.for_tokenizer(tokenizer(), (0,)), random.Random(0)
    places = [((), ready.start([]))]
    for _ in range(300):
        path, state = rng.choice(places[-8:] if rng.random() < 0.8 else places)
        fresh = llguidance.LLMatcher(ready._tokens, ready._grammar)
        assert fresh.consume_tokens(list(path))
        expected = [token for token, bias in enumerate(fresh.compute_logit_bias()) if bias]
        assert ready([state], torch.zeros(1, 320, device=DEVICE))[0].isfinite().nonzero()[:, 0].tolist() == expected
        assert ready.advance(state, 1) is None
        if token := rng.choice(expected):
            places.append(((*path, token), ready.advance(state, token)))
    assert max(len(path) for path, _ in places) > 6


def test_a_state_outlives_a_dead_end_after_it():
    ready = Regex("ab").for_tokenizer(tokenizer(), (0,))
    a, b = tokenizer().convert_tokens_to_ids(["a", "b"])
    after_a = ready.advance(ready.start([]), a)
    assert not ready.advance(after_a, b).reader.matcher.consume_token(b)
    assert ready([after_a], torch.zeros(1, 320, device=DEVICE)).isfinite().nonzero().tolist() == [[0, b]]


@pytest.mark.parametrize("strategy", [Sampling(n=4), BeamHF(4)], ids=repr)
def test_only_live_rows_have_a_matcher_however_long_the_output(strategy, monkeypatch):
    """The schema is an array of integers that is too long to end."""
    counts, call = [], JsonSchema.__call__

    def counting(self, states, scores):
        if len(counts) % 50 == 49:
            gc.collect()
            counts.append(sum(type(one) is grammars._Reader for one in gc.get_objects()))
        else:
            counts.append(0)
        return call(self, states, scores)

    monkeypatch.setattr(JsonSchema, "__call__", counting)
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 200}
    outputs(strategy, JsonSchema(schema), max_new_tokens=200)
    assert len(counts) == 200
    assert 0 < max(counts) <= len(PROMPTS) * (4 + 1)  # each request also keeps its first state


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
@pytest.mark.parametrize("beside", [[], [lambda ids, scores: scores + 1]], ids=["alone", "in lockstep"])
def test_a_grammar_works_through_the_drop_in(beside, settings, pace):
    model, ids = shared(vocab_size=320, eos_token_id=0), torch.tensor([[1, 1, 9], [4, 5, 6]], device=DEVICE)
    settings = settings | {"max_new_tokens": 24, "pad_token_id": 1, "eos_token_id": 0}
    direct = generate(model, ids, logits_processor=[*beside, Regex(PATTERN)], tokenizer=tokenizer(), **settings)
    own = [*beside, Regex(PATTERN, tokenizer=tokenizer())]
    custom = model.generate(ids, custom_generate=generate, logits_processor=own, **settings)
    texts = tokenizer().batch_decode([*direct[:, 3:], *custom[:, 3:]], skip_special_tokens=True)
    assert [text for text in texts if not re.fullmatch(PATTERN, text)] == []


@pytest.mark.parametrize("prompts", [1, 8])
def test_rows_are_spread_over_matchers_that_share_no_lock(prompts, monkeypatch):
    made, families, kind, call = [], [], llguidance.LLMatcher, Regex.__call__

    def noting(self, states, scores):
        families.append({state.reader.family for state in states})
        return call(self, states, scores)

    grammar = Regex("[a-z]{9}")
    monkeypatch.setattr(grammars, "_FAMILIES", 4)
    monkeypatch.setattr(llguidance, "LLMatcher", lambda *args, **kwargs: made.append(1) or kind(*args, **kwargs))
    monkeypatch.setattr(Regex, "__call__", noting)
    engine().generate(["no"] * prompts, Sampling(16 // prompts), seed=0, logits_processor=[grammar])
    assert (len(made), families[5]) == (4, {0, 1, 2, 3})
