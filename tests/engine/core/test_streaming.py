"""Streams, aborts and stop rules."""

import random
import threading

import pytest
import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Request, Sampling
from tests.models import byte_tokenizer, scripted_model, shared, table_model
from tests.references import assert_matches, hf_outputs, random_beam, random_prompt
from tests.strategies import ShrinkingBeam, VerifyTree
from tests.sweeps import sweep

PIECES = ["abcdef", "go S", "TO", "P!", "NE", "x", "S", "y"]


def saying(*pieces):
    """An engine whose model says `pieces` after a prompt of one token."""
    core = Tokenizer(WordLevel({piece: i for i, piece in enumerate(PIECES)}, "abcdef"))
    core.decoder = decoders.Fuse()
    return Engine(
        scripted_model([PIECES.index(piece) for piece in pieces]), PreTrainedTokenizerFast(tokenizer_object=core)
    )


@pytest.mark.parametrize(
    ("prompt", "pieces", "streamed", "reason"),
    [
        ("x", ["go S", "TO", "P!", "y"], ["go ", "", ""], "stop"),
        ("x", ["go S", "TO", "NE", "y"], ["go ", "", "STONE", "y"], "length"),
        ("x", ["y", "y", "go S", "TO"], ["y", "y", "go ", "STO"], "length"),
        ("x", ["y", "go S", "TO", "P!"], ["y", "go ", "", ""], "stop"),
        ("S", ["TO", "P!", "y", "y"], ["", ""], "stop"),
    ],
)
def test_a_stop_string_is_held_back_and_cut_off(prompt, pieces, streamed, reason, pace):
    engine, arguments = saying(*pieces), {"stop_strings": "STOP", "max_new_tokens": 4}
    events = list(engine.stream([[PIECES.index(prompt)]], Greedy(), **arguments))
    (output,) = engine.generate([[PIECES.index(prompt)]], Greedy(), **arguments)[0].outputs
    assert [event.text for event in events] == streamed
    assert (output.text, output.finish_reason) == ("".join(streamed), reason)


@pytest.mark.parametrize(
    "strategy",
    [Sampling(top_k=1), BeamHF(2, 0.0), BeamLegacy(2), ShrinkingBeam(2), VerifyTree(((2,), (2, 3), (2, 3, 7)))],
    ids=repr,
)
@pytest.mark.parametrize(
    "rule",
    [{"stop_strings": ["STOP"]}, {"stop_token_ids": [3]}, {"stopping_criteria": [lambda ids, _: ids[:, -1] == 3]}],
    ids=["string", "id", "criterion"],
)
def test_stop_rules_hold_under_every_strategy(strategy, rule):
    output = saying("go S", "TO", "P!", "y", "y").generate([[5]], strategy, max_new_tokens=5, **rule)[0].outputs[0]
    assert (output.token_ids, output.finish_reason) == ([1, 2, 3], "stop")


@pytest.mark.parametrize("seed", sweep(range(4), quick=[0, 1]))
def test_under_beam_search_stop_rules_test_candidates_as_in_hf(seed, pace):
    rng, tokenizer = random.Random(seed), byte_tokenizer()
    letters = tokenizer.decode(list(range(1, 19)))
    requests = []
    for strategy in [random_beam(rng), Greedy()] * 4:
        strings = [rng.choice(letters), *("".join(rng.choices(letters, k=2)) for _ in range(20))]
        rule = rng.choice(
            [{"stop_strings": strings}, {"stopping_criteria": [lambda ids, _: ids[:, -2:].sum(1) % 5 == 0]}]
        )
        requests.append(
            Request(random_prompt(rng), strategy, max_new_tokens=12, eos_token_id=[0, 18][: rng.randint(1, 2)], **rule)
        )
    results = Engine(shared(), tokenizer).generate(requests)
    for request, result in zip(requests, results, strict=True):
        assert_matches(
            result, hf_outputs(shared(), request.prompt, request.strategy, tokenizer=tokenizer, **request.options)
        )
    assert "stop" in {result.outputs[0].finish_reason for result in results}


def test_a_character_of_four_tokens_arrives_once_and_whole():
    tokenizer = byte_tokenizer()
    engine = Engine(scripted_model(tokenizer("a😀b").input_ids, len(tokenizer)), tokenizer)
    assert [event.text for event in engine.stream("x", Greedy(), max_new_tokens=6)] == ["a", "", "", "", "😀", "b"]


def sentencepiece(*pieces):
    """An engine that says `pieces`, with a tokenizer that adds spaces and falls back on bytes as Llama 2's does."""
    names = ["abcdef", "<s>", "▁a", "▁b", "▁STOP", "ST", "OP", "user", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>", "<0x0A>"]
    core = Tokenizer(WordLevel({name: i for i, name in enumerate(names)}, "abcdef"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    model = scripted_model([names.index(piece) for piece in pieces], len(names))
    return Engine(model, PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>"))


@pytest.mark.parametrize(
    ("pieces", "stop", "text", "reason"),
    [
        ("▁b <0xF0> <0x9F> <0x98> <0x80> ▁b", None, " b😀 b", "length"),
        ("▁b <0x0A> <0xF0> <0x9F>", None, " b" + "\ufffd" * 3, "length"),
        ("▁b <s> user ▁b", "<s>user", " b", "stop"),
        ("▁b ST <s> OP ▁b", "STOP", " bSTOP b", "length"),
        ("▁STOP ▁b", " STOP", "", "stop"),
        ("▁b ▁b", "ab", " b b", "length"),
    ],
)
def test_text_agrees_with_the_stream_and_the_matcher_around_bytes_spaces_and_special_tokens(pieces, stop, text, reason):
    engine = sentencepiece(*pieces.split())
    events = list(engine.stream([[2]], Greedy(), max_new_tokens=len(pieces.split()), stop_strings=stop))
    (output,) = events[-1].result.outputs
    assert ("".join(event.text for event in events), output.text, output.finish_reason) == (text, text, reason)


def test_a_pruned_sample_gets_a_last_event():
    options = {"max_new_tokens": 3, "bad_words_ids": [[1, 0], [1, 1]]}
    events = list(Engine(table_model(2, {})).stream([[0]], Sampling(16, 0), **options))
    kept = {output.index for output in events[-1].result.outputs}
    assert sorted(event.index for event in events if event.error) == sorted(set(range(16)) - kept) != []


def test_a_stream_left_open_by_another_thread_holds_up_nobody_and_loses_nothing():
    engine, events = Engine(shared()), []
    stream = engine.stream([[1]], Greedy())
    thread = threading.Thread(target=lambda: events.append(next(stream)))
    thread.start()
    thread.join()
    (result,) = engine.generate([[1]], Greedy())
    events += stream
    assert [token for event in events for token in event.token_ids] == result.outputs[0].token_ids


def test_joined_events_equal_the_results_and_only_a_requests_last_is_finished(pace):
    engine = Engine(shared(vocab_size=257), byte_tokenizer())
    requests = [
        Request("one", Sampling(4, 7), id="a"),
        Request("two", BeamHF(3, num_return_sequences=2)),
        Request("", Greedy()),
    ]
    options = {"eos_token_id": list(range(0, 250, 15)), "max_new_tokens": 40}
    results, events = engine.generate(requests, **options), list(engine.stream(requests, **options))

    assert len({len(output.token_ids) for output in results[0].outputs}) > 1  # some go on after the first has ended
    for result in results:
        own = [event for event in events if event.request_id == result.id]
        assert [event.finished for event in own] == [False] * (len(own) - 1) + [True]
        assert (own[-1].result, own[-1].error) == (result, result.error)
        for output in result.outputs:
            pieces = [event for event in own if event.index == output.index]
            assert "".join(event.text for event in pieces) == output.text
            assert [token for event in pieces for token in event.token_ids] == output.token_ids
            assert [event.finish_reason for event in pieces] == [None] * (len(pieces) - 1) + [output.finish_reason]


def test_events_come_while_the_engine_runs_and_leave_torchs_modes_alone(pace):
    engine = Engine(shared())
    for count, _ in enumerate(engine.stream([[1]], Greedy()), 1):
        assert engine.stats.steps <= count + 1
        assert torch.is_grad_enabled()
        assert not torch.is_inference_mode_enabled()


def test_a_running_and_a_waiting_request_can_be_aborted(pace):
    engine = Engine(shared(), cache_tokens=128)
    requests = [Request([1, 2], Sampling(2, 0), id=id) for id in "abcd"]
    last = {}
    for count, event in enumerate(engine.stream(requests, max_new_tokens=25)):
        last[event.request_id] = event
        if count == 5:
            assert [engine.abort(id) for id in ("a", "d", "nobody")] == [True, True, False]
    assert {id: (event.finished, event.error) for id, event in last.items()} == {
        **dict.fromkeys("ad", (True, "the request was aborted")),
        **dict.fromkeys("bc", (True, None)),
    }
    alone = engine.generate(requests[1:2], max_new_tokens=25)[0]
    assert_matches(last["b"].result, [(output.token_ids, output.score) for output in alone.outputs])
    assert not engine.abort("b")


def test_another_thread_can_abort():
    engine = Engine(shared())

    def abort_from_a_thread(_):
        thread = threading.Thread(target=engine.abort, args=["1"])
        thread.start()
        thread.join()

    results = engine.generate([Request([1], max_new_tokens=2), [1]], Greedy(), on_result=abort_from_a_thread)
    assert [result.error for result in results] == [None, "the request was aborted"]


def test_a_dropped_stream_frees_its_blocks_and_closing_the_engine_ends_an_open_one(pace):
    engine = Engine(shared())
    stream = engine.stream([[1, 2]] * 3, Sampling(2))
    next(stream)
    assert engine._core.runner.cache.pools[0].blocks.held > 0
    del stream
    assert engine._core.runner.cache.pools[0].blocks.held == 0
    assert_matches(engine.generate([[1]], Greedy())[0], hf_outputs(shared(), [1], Greedy(), max_new_tokens=20))

    stream = engine.stream([[1]], Greedy())
    next(stream)
    engine.close()
    assert list(stream) == []


def test_a_wrong_option_raises_before_the_first_event():
    with pytest.raises(TypeError, match="top_k"):
        Engine(shared()).stream([[1]], Greedy(), top_k=3)
