import dataclasses
import math
import pickle
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from decodelab import KEEP, BeamHF, BeamLegacy, Engine, Greedy, Sampling, Speculative, Trace
from decodelab.engine.results import trace_tokens
from decodelab.engine.text.detokenizer import Detokenizer
from tests.models import DEVICE, blurred, byte_tokenizer, scripted_model, shared, table_model
from tests.strategies import BestFirst, VerifyTree

SVG = "{http://www.w3.org/2000/svg}"


def traced(strategy, model=None, tokenizer=None, prompt=(1, 2), **options):
    engine = Engine(model or shared(), tokenizer)
    return engine.generate([list(prompt)], strategy, trace=True, seed=0, **{"max_new_tokens": 8, **options})[0]


def path_of(frame, node):
    return [] if node < 0 else [*path_of(frame, frame.parent[node]), frame.token[node]]


def made(nodes, paths=(), **more):
    """A trace of (step, parent, token, score, fate)."""
    columns = dict(
        zip(("step", "parent", "token", "score", "fate"), map(np.array, zip(*nodes, strict=True)), strict=True)
    )
    return Trace(**columns, paths=[np.array(path) for path in paths], **more)


def chips(drawing):
    """For each token that is drawn: its tooltip, its label and its box."""
    groups = [g for g in ElementTree.fromstring(drawing.svg).iter(f"{SVG}g") if g.find(f"{SVG}title") is not None]
    return [(g.find(f"{SVG}title").text, g.find(f"{SVG}text").text, g.find(f"{SVG}rect").attrib) for g in groups]


def test_the_frame_of_a_search_worked_by_hand():
    model = table_model(
        4,
        {(0, 3): [0.1, 0.5, 0.4, 0.0], (1, 1): [0.3, 0.3, 0.2, 0.2], (1, 2): [0.55, 0.45, 0.0, 0.0]},
        [0.9, 0.1, 0, 0],
    )
    result = traced(BeamLegacy(2, 2), model, prompt=[3], eos_token_id=0)
    frame = result.trace.to_frame()
    assert list(frame[["step", "position", "parent", "token", "fate"]].itertuples(name=None)) == [
        (0, 0, 0, -1, 1, "pruned"),
        (1, 0, 0, -1, 2, "kept"),
        (2, 1, 1, 1, 0, "finished"),
        (3, 1, 1, 1, 1, "kept"),
        (4, 2, 2, 3, 0, "finished"),
    ]
    assert np.exp(frame.logprob).tolist() == pytest.approx([0.5, 0.4, 0.55, 0.45, 0.9])
    assert np.exp(frame.total).tolist() == pytest.approx([0.5, 0.4, 0.22, 0.18, 0.162])
    assert frame.score.tolist() == pytest.approx(frame.total.tolist())
    assert result.trace.fate.tolist() == ["kept", "kept", "finished", "kept", "finished"]
    assert frame.text.isna().all()


@pytest.mark.parametrize("kind", ["beam", "samples", "chain", "tree", "parked"])
def test_every_token_has_the_models_logprob_and_outputs_end_in_finished_ones(kind, pace):
    model = shared()
    strategy = {
        "beam": BeamHF(3, num_return_sequences=3),
        "samples": Sampling(3),
        "chain": Speculative(blurred(model), 3, Sampling(2)),
        "tree": Speculative(blurred(model), 2, branching=[2]),
        "parked": BestFirst(150),
    }[kind]
    result = traced(strategy, max_new_tokens=3 if kind == "parked" else 6, eos_token_id=4)
    frame = result.trace.to_frame()
    for node in frame.index[:40]:
        *before, token = path_of(frame, node)
        with torch.no_grad():
            logits = model(torch.tensor([[1, 2, *before]], device=DEVICE)).logits[0, -1]
        assert frame.logprob[node] == pytest.approx(logits.log_softmax(0)[token].item(), abs=1e-4)
        assert frame.position[node] == len(before)
    for output, path in zip(result.outputs, result.trace.paths, strict=True):
        assert frame.token[path].tolist() == output.token_ids
        assert frame.fate[path].tolist() == ["kept"] * (len(path) - 1) + ["finished"]
        assert (frame.total[path[-1]], frame.score[path[-1]]) == pytest.approx((output.logprob, output.score))
    assert KEEP not in frame.token.values
    fates = {"samples": set(), "chain": {"rejected"}, "tree": {"rejected"}}.get(kind, {"pruned"})
    assert set(frame.fate) == {"kept", "finished", *fates}
    assert set(frame.index[frame.fate == "kept"]) <= set(frame.parent)
    assert not set(frame.index[frame.fate == "pruned"]) & set(frame.parent)


def test_the_guesses_that_are_not_rejected_are_those_that_were_accepted():
    result = traced(Speculative(blurred(shared()), 3), max_new_tokens=20)
    frame, (output,) = result.trace.to_frame(), result.outputs
    assert frame.token[frame.fate != "rejected"].tolist() == output.token_ids
    assert frame.drafted[frame.fate != "rejected"].sum() == output.extras["accepted"] > 0
    assert frame.drafted[frame.fate == "rejected"].all()


def test_a_users_own_guesses_are_rejected_too():
    frame = traced(
        VerifyTree(((2,), (5,), (5, 6))), scripted_model([1, 2, 3, 4]), prompt=[0], max_new_tokens=4
    ).trace.to_frame()
    first = frame[frame.step == 0]
    assert list(zip(first.token, first.fate, strict=True)) == [
        (1, "kept"),
        (2, "kept"),
        (5, "rejected"),
        (6, "rejected"),
    ]


def test_a_carried_row_is_its_token_with_its_last_score_and_its_end():
    nodes = [(0, -1, 5, -1.0, "kept"), (0, -1, 6, -2.0, "parked"), (0, -1, 7, -3.0, "parked")]
    nodes += [(1, 0, 8, -9.0, "parked"), (1, 1, KEEP, -2.0, "kept"), (1, 2, KEEP, -4.0, "parked")]
    nodes += [(2, 4, 9, -2.5, "parked"), (2, 5, KEEP, -5.0, "kept"), (3, 6, KEEP, 1.0, "finished")]
    frame = made(nodes, notes={"score": np.arange(9)}).to_frame()
    assert list(frame[["parent", "token", "score", "fate", "note_score"]].itertuples(name=None)) == [
        (0, -1, 5, -1.0, "kept", 0),
        (1, -1, 6, -2.0, "kept", 1),
        (2, -1, 7, -5.0, "pruned", 2),
        (3, 0, 8, -9.0, "pruned", 3),
        (6, 1, 9, 1.0, "finished", 6),
    ]


def test_a_failed_request_shows_how_far_it_came():
    engine = Engine(shared())
    events = engine.stream([[1, 2]], Speculative(shared(), 2), max_new_tokens=20, trace=True)
    next(events)
    engine.abort("0")
    trace = list(events)[-1].result.trace
    last = trace.to_frame().query("step == step.max()")
    assert list(zip(last.fate, last.logprob.isna(), strict=True)) == [("kept", False), ("kept", True), ("kept", True)]
    assert len(chips(trace.draw())) == len(trace.step)

    empty = traced(Greedy(), suppress_tokens=list(range(19))).trace
    assert (len(empty.to_frame()), chips(empty.draw()), empty.parting(trace)) == (0, [], 0)


def test_a_paths_texts_join_to_its_output_with_whole_characters_and_leading_spaces():
    tokenizer, said = byte_tokenizer(), "é 你🙂<end>"
    model = scripted_model(tokenizer.encode(said), len(tokenizer))
    result = traced(Greedy(), model, tokenizer, prompt=[70], max_new_tokens=11)
    assert result.trace.to_frame().text.tolist() == ["", "é", " ", "", "", "你", "", "", "", "🙂", "<end>"]

    core = Tokenizer(WordLevel({"▁a": 0, "▁cat": 1, "s": 2}, "s"))
    core.decoder = decoders.Metaspace()
    words = PreTrainedTokenizerFast(tokenizer_object=core)
    assert trace_tokens.texts(Detokenizer(words, True).after([0]), [-1, 0, 1], [1, KEEP, 2]) == [" cat", "", "s"]


def test_without_tracing_nothing_of_it_runs_and_a_trace_is_plain_data(monkeypatch):
    trace = traced(BeamHF(2), tokenizer=byte_tokenizer()).trace
    assert pickle.loads(pickle.dumps(trace)).draw() == trace.draw()
    assert b"okenizer" not in pickle.dumps(trace)
    monkeypatch.setattr("decodelab.engine.records.token_tree.TokenTree.trace", None)
    assert Engine(shared(), byte_tokenizer()).generate([[1]], BeamHF(2), max_new_tokens=2)[0].trace is None


def test_two_searches_part_where_their_paths_first_differ():
    wide, legacy = (
        traced(strategy, max_new_tokens=10, eos_token_id=[4, 5, 6]).trace for strategy in (BeamHF(3), BeamLegacy(3))
    )
    first_end = legacy.step[legacy.fate == "finished"][0]  # only the fixed width fills that place
    assert wide.parting(legacy) == legacy.parting(wide) == first_end > 0
    drawing = wide.beside(legacy, names=["fixed", "shrinking"])
    assert all(text in drawing.svg for text in (f"the searches part at step {first_end}", "fixed: ", "shrinking: "))
    assert len(chips(drawing)) == len(wide.step) + len(legacy.step)
    marked = [tip for tip, _, box in chips(drawing) if "stroke" in box]
    assert len(marked) == sum(wide.step == first_end) - sum(legacy.step == first_end) > 0
    assert all(f"step {first_end}:" in tip for tip in marked)

    greedy, speculative = traced(Greedy()).trace, traced(Speculative(blurred(shared()), 3)).trace
    assert greedy.parting(speculative) is None
    assert "the first outputs are equal" in greedy.beside(speculative).svg
    assert greedy.parting(traced(Greedy(), max_new_tokens=5).trace) == 5


def test_a_wide_long_search_is_drawn_whole_within_the_page_and_without_overlaps():
    trace = traced(BeamHF(8), max_new_tokens=40).trace
    assert trace._repr_svg_() == trace.draw()._repr_svg_()
    boxes = np.array([[float(box[key]) for key in ("x", "y", "width", "height")] for *_, box in chips(trace.draw())])
    low, high, page = boxes[:, :2], boxes[:, :2] + boxes[:, 2:], ElementTree.fromstring(trace.draw().svg)
    assert (high < [float(page.get("width")), float(page.get("height"))]).all()
    assert ((low[:, None] < high) & (high[:, None] > low)).all(2).sum() == len(boxes) == 8 * 40

    part = trace.draw(width=1, length=30)
    assert [int(label) for _, label, _ in chips(part)] == trace.token[trace.paths[0][:30]].tolist()
    assert "30 of them are drawn" in part.svg
    assert [text.text for text in ElementTree.fromstring(part.svg).iter(f"{SVG}text")].count("…") == 1


def test_text_stays_text():
    texts = ["</text><b>&", "\x00\n\u202e", "$x$ 你", "\ud800", "w" * 500]
    trace = made([(0, -1, i, math.inf, "finished") for i in range(5)], text=texts, strategy="<script>")
    assert [label for _, label, _ in chips(trace.draw())] == [
        "</text><b>&",
        r"\x00\n\u202e",
        "$x$·你",
        r"\ud800",
        "w" * 15 + "…",
    ]
    both = trace.beside(dataclasses.replace(trace, strategy="\x1b<i>")).svg
    assert both.isascii()
    assert {node.tag.removeprefix(SVG) for node in ElementTree.fromstring(both).iter()} == {
        "svg",
        "rect",
        "g",
        "text",
        "path",
        "title",
    }


def test_wrong_arguments_are_named():
    trace = made([(0, -1, 1, 0.0, "finished")])
    with pytest.raises(TypeError, match="trace=True, not NoneType"):
        trace.beside(None)
    with pytest.raises(ValueError, match="names must be two"):
        trace.beside(trace, names="ab")
    with pytest.raises(ValueError, match="width"):
        trace.draw(width=0)
