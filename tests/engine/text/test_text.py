"""An output's text is what it adds to its prompt, and scored tokens spell the text that was given."""

import functools
import random
import re
from dataclasses import dataclass

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from decodelab import (
    SMC,
    BeamHF,
    BestOfN,
    Bounds,
    Branches,
    Engine,
    Greedy,
    Regex,
    Request,
    Sampling,
    StepBeam,
    Strategy,
    toy_model,
)
from tests.models import DEVICE, shared
from tests.vocabularies import KINDS, llama, saying

every_kind = pytest.mark.parametrize("kind", KINDS)
BITS = ["we", " walk", "ed", ".", " .", ",", " home", "\n", "    ", " ", "é", "日本語", "🙂", " do not", "n't", "a"]


@functools.cache
def engine_for(kind):
    tokenizer = KINDS[kind]()
    return Engine(shared(vocab_size=len(tokenizer), max_position_embeddings=4096), tokenizer)


def decoded(tokenizer, ids, skip=True):
    return tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)


@dataclass(frozen=True)
class Recite(Strategy):
    """Says the record's `ids`, and notes what `rows.text` makes of them."""

    def bounds(self, max_new_tokens):
        return Bounds(rows=1, lanes=True)

    def step(self, rows):
        record, parent = rows.request.record, rows.length.new_zeros(1)
        token = parent + record["ids"][int(rows.length[0])]
        if "texts" in record:
            record["texts"].append(rows.text(0, int(token)))
        return Branches(parent, token, rows.score, finished=rows.ends(parent, token))


def recited(engine, cases, **options):
    """For each (prompt, ids, own options): its result, its pieces of text, and its row's text at each step."""
    requests = [
        Request(prompt, record={"ids": ids, "texts": []}, max_new_tokens=len(ids), **own) for prompt, ids, own in cases
    ]
    events = list(engine.stream(requests, Recite(), ignore_eos=True, **options))
    for place, request in enumerate(requests):
        own = [event for event in events if event.request_id == str(place)]
        yield own[-1].result, [event.text for event in own], request.record["texts"]


def random_ids(rng, tokenizer, size):
    """Sound text, with special tokens between its bits."""
    ids = []
    while len(ids) < size:
        ids += tokenizer.encode("".join(rng.choices(BITS, k=3)), add_special_tokens=False)
        ids += rng.choices(tokenizer.all_special_ids, k=rng.choice([0, 0, 1, 6]))
    return ids


@every_kind
@pytest.mark.parametrize("skip", [True, False])
def test_the_prompts_text_and_the_outputs_join_to_the_whole_wherever_text_appears(kind, skip):
    engine, rng, cases = engine_for(kind), random.Random(0), []
    for _ in range(16):
        ids = rng.choices(engine.tokenizer.all_special_ids) + random_ids(rng, engine.tokenizer, 24)
        cut = rng.choice([1, 2, rng.randrange(1, len(ids))])
        cases.append((ids[:cut], ids[cut:], {}))
    found = recited(engine, cases, skip_special_tokens=skip, trace=True)
    for (prompt, ids, _), (result, pieces, texts) in zip(cases, found, strict=True):
        whole = decoded(engine.tokenizer, prompt + ids, skip)
        # The prompt may end inside a character, which is then the output's.
        starts = [decoded(engine.tokenizer, prompt[: len(prompt) - back], skip).rstrip("\ufffd") for back in range(4)]
        expected = whole.removeprefix(max(filter(whole.startswith, starts), key=len))
        shown = zip(result.trace.text, ids, strict=True)
        traced = "".join(text for text, id in shown if not (skip and id in engine.tokenizer.all_special_ids))
        assert result.outputs[0].text == "".join(pieces) == texts[-1] == traced == expected


@every_kind
def test_any_tokens_at_all_read_the_same_one_by_one_as_together(kind):
    engine, rng = engine_for(kind), random.Random(1)
    prompt = engine.tokenizer.encode("we walk")
    cases = [(prompt, rng.choices(range(len(engine.tokenizer)), k=50), {}) for _ in range(6)]
    for (_, ids, _), (result, pieces, texts) in zip(cases, recited(engine, cases), strict=True):
        start = decoded(engine.tokenizer, prompt)
        assert [start + text for text in texts] == [decoded(engine.tokenizer, prompt + ids[:n]) for n in range(1, 51)]
        assert result.outputs[0].text == "".join(pieces) == texts[-1]


@every_kind
def test_text_ends_before_a_stop_string_in_results_and_streams_alike(kind):
    engine, rng = engine_for(kind), random.Random(2)
    tokenizer, stops = engine.tokenizer, ["home.", "d w", "\n\n", engine.tokenizer.all_special_tokens[0] + "w", "本"]
    prompt, said = (
        tokenizer.encode("a a", add_special_tokens=False),
        (random_ids(rng, tokenizer, 24) for _ in range(16)),
    )
    cases, start, stopped = [(prompt, ids, {}) for ids in said], decoded(tokenizer, prompt), 0
    for result, pieces, _ in recited(engine, cases, stop_strings=stops):
        (output,) = result.outputs
        whole = decoded(tokenizer, prompt + output.token_ids, skip=False)
        found = re.search("|".join(map(re.escape, stops)), whole)
        before = re.sub("|".join(map(re.escape, tokenizer.all_special_tokens)), "", whole[: found and found.start()])
        assert "".join(pieces) == output.text
        assert decoded(tokenizer, prompt + output.token_ids).startswith(start + output.text)
        assert "".join((start + output.text).split()) == "".join(
            before.split()
        )  # some put spaces around special tokens
        stopped += bool(found)
    assert stopped


@pytest.mark.parametrize(
    ("prompt", "pieces", "text"),
    [
        ("def f():\n", "▁▁▁▁ pass", "    pass"),
        ("we</s>", "▁walk", " walk"),
        ("🙂", "<0xF0> <0x9F>", "\ufffd" * 2),
    ],
)
def test_llamas_tokenizer_loses_no_space_and_repeats_no_byte(prompt, pieces, text):
    tokenizer, pieces, seen = llama(), pieces.split(), []
    engine = Engine(saying(tokenizer, prompt, pieces), tokenizer)

    def scorer(candidates):
        seen.extend(one.text for one in candidates)
        return [0.0] * len(candidates)

    best = Sampling(top_k=1)
    for strategy in Greedy(), BeamHF(2), BestOfN(scorer, base=best), StepBeam(scorer, 1, 1, sampling=best):
        assert engine.generate(prompt, strategy, max_new_tokens=len(pieces))[0].outputs[0].text == text
    assert seen == [text] * 2


def test_a_stop_string_may_begin_in_the_prompts_bytes():
    tokenizer = llama()
    engine = Engine(saying(tokenizer, "a\n", ["<0x0A>", "a"]), tokenizer)
    (output,) = engine.generate("a\n", Greedy(), stop_strings="\n\n")[0].outputs
    assert (output.text, len(output.token_ids)) == ("", 1)


def test_an_encoder_decoders_output_is_decoded_alone():
    tokenizer = KINDS["metaspace"]()
    engine, ids = Engine(shared("t5", vocab_size=len(tokenizer)), tokenizer), tokenizer.encode("we walk home")
    cases = [("a", ids, {}), ("a", ids, {"stop_strings": " home"})]
    assert ["".join(pieces) for _, pieces, _ in recited(engine, cases)] == ["we walk home", "we walk"]


def test_a_grammar_holds_for_the_text_with_its_leading_space():
    pytest.importorskip("llguidance", reason="needs the extra [grammar]")
    for pattern in " walk", "walk", "  [a-c]{2}":
        (result,) = engine_for("llama").generate("we", Greedy(), logits_processor=Regex(pattern))
        assert re.fullmatch(pattern, result.outputs[0].text)


@pytest.mark.parametrize(("kind", "bit"), [("llama", "we walk "), ("llama", "🙂"), ("byte_level", "\ufffd")])
def test_decoding_grows_with_the_output_and_not_with_the_prompt(kind, bit, monkeypatch):
    engine, sizes = engine_for(kind), []
    tokenizer, decode = engine.tokenizer, engine.tokenizer.decode
    said, prompt = tokenizer.encode(bit * 400, add_special_tokens=False), tokenizer.encode("we walk" * 500)

    def cost(prompt_size, size):
        sizes.clear()
        request = Request(prompt[:prompt_size], Recite(), record={"ids": said}, max_new_tokens=size, stop_strings="zz")
        assert list(engine.stream(request))[-1].result.stats.longest == size
        return sum(sizes)

    monkeypatch.setattr(tokenizer, "decode", lambda ids, **rest: sizes.append(len(ids)) or decode(ids, **rest))
    assert cost(30, 200) < 6.5 * cost(30, 40)
    assert cost(900, 40) < 1.1 * cost(30, 40)


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"word_ends"}))
@pytest.mark.parametrize("prompt", ["we walk", "we walk ", "we walk\n", "home."])
def test_scored_tokens_spell_the_prompt_and_the_continuation(kind, prompt):
    engine, texts = engine_for(kind), ["ed", ".", " home", "ed home", "", "0", "a", "\nwe"]
    if kind == "word_piece" and prompt == "home.":
        texts = [" home", ".", "ed"]
    if kind == "word_piece":
        texts = [text for text in texts if text != "0"]  # it has no "##0"
    tokenizer, (result,) = engine.tokenizer, engine.score([prompt], [texts], add_special_tokens=False)
    assert result.prompt_ids == tokenizer.encode(prompt, add_special_tokens=False)
    for text, output in zip(texts, result.outputs, strict=True):
        spelt = decoded(tokenizer, result.prompt_ids + output.token_ids, skip=False)
        if kind in ("metaspace", "word_piece"):  # they keep only one space between words
            assert spelt.replace(" .", ".").split() == (prompt + text).replace("\n.", ".").replace(" .", ".").split()
        else:
            assert (spelt.lstrip(), output.text) == (prompt + text, text)


def test_llamas_continuations_gain_no_space_and_no_bos():
    engine = engine_for("llama")
    (result,) = engine.score(["we walk"], [["ed", ".", " home", "a</s>"]])
    spelt = [engine.tokenizer.convert_ids_to_tokens(output.token_ids) for output in result.outputs]
    assert spelt == [["ed"], ["."], ["▁home"], ["a", "</s>"]]


def test_a_continuation_that_cannot_be_spelt_fails_its_request():
    bad, good = engine_for("word_ends").score(["we walk", "we"], ["ed", " walk"])
    assert "no tokens that add 'ed'" in bad.error
    assert good.outputs[0].text == " walk"


def test_a_strategy_can_spell_text_to_follow_a_row():
    class Says(Strategy):
        def bounds(self, max_new_tokens):
            return Bounds(rows=1)

        def step(self, rows):
            parent, (token, *then) = rows.length.new_zeros(1), rows.spell(0, "\nWait")
            return Branches(parent, parent + token, rows.score, finished=parent.bool(), then=[then])

    assert engine_for("llama").generate("we", Says(), max_new_tokens=5)[0].outputs[0].text == "\nWait"


def test_a_bad_word_is_banned_without_its_space_by_a_tokenizer_that_drops_line_breaks():
    tokenizer = KINDS["metaspace"]()
    engine = Engine(saying(tokenizer, "we walk", ["ed"]), tokenizer)
    texts = [
        engine.generate("we walk", Greedy(), max_new_tokens=1, bad_words=ban)[0].outputs[0].text for ban in ([], "ed")
    ]
    assert texts[0] == "ed" != texts[1]


@pytest.mark.parametrize("strategy", [Greedy(), BeamHF(2)], ids=repr)
@pytest.mark.parametrize(
    ("stop", "text", "size"),
    [("sat", "cat ", 2), (" sat on", "cat", 3), ("the cat", "", 1), ("t o", "cat sa", 3), ("dog", "cat sat on it", 5)],
)
def test_a_toy_model_stops_at_a_string(strategy, stop, text, size):
    model, tokenizer = toy_model({"the": {"cat": 1}, "cat": {"sat": 1}, "sat": {"on": 1}, "on": {"it": 1}})
    (output,) = Engine(model.to(DEVICE), tokenizer).generate("the", strategy, stop_strings=stop)[0].outputs
    assert (output.text, len(output.token_ids)) == (text, size)


def test_a_stop_string_of_several_bytes_needs_no_matcher_from_hf_and_one_that_cannot_come_is_refused():
    engine = engine_for("python_bytes")
    ((result, pieces, _),) = recited(engine, [("a", engine.tokenizer.encode("bécd"), {"stop_strings": "é"})])
    assert (pieces, result.outputs[0].finish_reason) == (["b", "", ""], "stop")
    with pytest.raises(ValueError, match="cannot match the stop_strings"):
        engine_for("metaspace").generate("a", Greedy(), stop_strings="\n")


def test_a_tokenizer_of_words_alone_stops_and_scores():
    core = Tokenizer(models.WordLevel({"x": 0, "y": 1, "z": 2}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    engine = Engine(saying(tokenizer, "x", ["y", "z", "y"]), tokenizer)
    assert engine.generate("x", Greedy(), stop_strings=" z")[0].outputs[0].text == " y"
    assert [output.token_ids for output in engine.score("x", [["y", " z"]])[0].outputs] == [[1], [2]]


@pytest.mark.parametrize("strategy", [SMC, StepBeam, BestOfN])
def test_a_scorer_gets_a_finished_text_cut_as_its_output_is(strategy):
    def scorer(candidates):
        judged.update(one.text for one in candidates if one.finished)
        return [0.0] * len(candidates)

    table = {"go": {"a": 0.5, "b": 0.5}, "a": {"stop": 1.0}, "b": {"c": 1.0}, "c": {"stop": 1.0}}
    engine, judged = Engine(*toy_model(table)), set()
    (result,) = engine.generate("go", strategy(scorer), seed=0, stop_strings=" stop")
    assert {output.text for output in result.outputs} <= judged == {"a", "b c"}
