import json
from pathlib import Path

import numpy as np
import pytest

from decodelab import BeamHF, Engine, Trace
from decodelab.experiments.analysis import load_trace
from decodelab.experiments.runs import traces
from decodelab.experiments.runs.folder import read_run
from decodelab.experiments.scoring import comparison
from tests.experiments.commands import outputs

SHORT = "generation.max_new_tokens=5", "parity.limit=0"


def page(folder="out"):
    return Path(folder, "report.html").read_text(encoding="utf-8")


def test_a_run_stores_every_trace_and_draws_the_first_also_when_resumed(command, model_folder):
    Path("in.json").write_text(json.dumps(["", "<script>", "b", "c", "d", "e"]))
    run = *SHORT, "data.path=in.json", "model.chat_template=false", "generation.trace=true"
    assert command(*run)[0] == 0
    (result,) = Engine.from_pretrained(model_folder).generate(["e"], BeamHF(4), max_new_tokens=5, trace=True)
    stored, own = load_trace("out", 5).to_frame(), result.trace.to_frame()
    numbers = ["score", "logprob", "total"]
    assert stored.drop(columns=numbers).equals(own.drop(columns=numbers))
    assert stored[numbers].values == pytest.approx(own[numbers].values, abs=1e-4)
    assert (page().count("<svg"), "<script" in page()) == (4, False)

    for id, message in (0, "has no trace: the prompt is empty"), (6, "has no prompt 6"):
        with pytest.raises(ValueError, match=message):
            load_trace("out", id)

    Path("out/report.html").unlink()
    assert "5 of 6 prompts are in the folder already" in command(*run)[1]
    assert page().count("<svg") == 4


def test_a_number_that_is_not_finite_is_stored_as_json_allows():
    ids, odd = np.array([-1]), np.array([np.inf], np.float32)
    arrays = {"step": ids + 1, "parent": ids, "token": ids + 2, "fate": np.array(["finished"])}
    text = json.dumps(traces.saved(Trace(**arrays, score=odd, logprob=-odd, notes={"mine": odd})), allow_nan=False)
    assert traces.restored(json.loads(text)).to_frame()[["score", "logprob", "mine"]].isna().all(axis=None)
    assert "1 finished" in traces.drawn(json.loads(text))


def test_merged_shards_keep_their_traces_and_a_sweep_shows_where_two_part(command, monkeypatch):
    monkeypatch.setattr(comparison, "_pictures", lambda *_: [])
    sweep = "-m", "decoding.num_beams=2,3", "shard.count=2", "shard.index=0,1"
    assert command(*sweep, *SHORT, "data.limit=2", "generation.trace=true")[0] == 0
    assert page("out/merged/0").count("<svg") == 2
    compared = Path("out/comparison.html").read_text(encoding="utf-8")
    assert all(text in compared for text in ("the searches part at step 0", "BeamHF width=3: "))


def test_a_run_without_traces_is_the_run_that_it_was_before_the_key(command):
    old = read_run(Path(__file__).parents[2] / "samples" / "run_format_2").metrics
    run = "data.limit=1", "parity.limit=1", f"generation.max_new_tokens={old['config']['generation']['max_new_tokens']}"
    assert command(*run)[0] == 0
    assert read_run("out").metrics["identity"]["generation"] == old["identity"]["generation"]
    assert ("trace" in outputs()[0], "<svg" in page()) == (False, False)
    assert "it differs in: generation" in command(*run, "generation.trace=true")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generation.trace=3"], "generation.trace must be"),
        (["generation.trace=true", "experiment=parity"], "generation.trace is for experiment=decode"),
    ],
)
def test_a_trace_that_cannot_be_kept_is_refused(command, arguments, message):
    status, printed = command(*arguments)
    assert (status, message in printed) == (2, True)
