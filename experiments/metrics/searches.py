"""How well a search did: against an exact one, against its constraints, and over all its outputs."""

from statistics import fmean
from typing import Any

from decodelab.decoding.phrases import check_field, phrases_in
from decodelab.engine.base import checks
from decodelab.experiments.hf.reference import RESCALING, tolerance
from decodelab.experiments.metrics.metric import Item, Metric
from decodelab.experiments.metrics.words import Stemmed
from decodelab.experiments.runs.folder import read_run
from decodelab.experiments.runs.identity import without_later_defaults

_INCIDENTAL = ("model.device", "generation.trace", "generation.logprobs", "generation.logprobs_of")


class SearchErrors(Metric):
    """The share of prompts whose first output gets this `verdict` from the run of `BestFirst` in the folder `exact`.

    It is beaten if that run found a likelier one, proved best if it reaches that run's bound, and else undecided.
    """

    unit = "%"
    meaning = "prompts with this verdict from the exact search"

    def __init__(self, exact: str, verdict: str) -> None:
        self._verdict = checks.choice("verdict", verdict, ("proved_best", "beaten", "undecided"))
        if exact is None:
            raise ValueError("exact must be the folder of a run with decoding=best_first")
        run = read_run(str(exact))
        self._run, self._lines = run.metrics, {line["id"]: line for line in run.lines()}
        if any("bound" not in output["extras"] for line in self._lines.values() for output in line["outputs"]):
            raise ValueError(f"the run in {exact} is not one of decoding=best_first")
        if names := [name for name in RESCALING if self._run["config"]["generation"].get(name) is not None]:
            raise ValueError(f"with generation.{names[0]}, the bounds in {exact} may not be log-probabilities")

    def statistics(self, item: Item) -> float | None:
        theirs, ours = _problem(self._run), _problem(item.run)
        if keys := [key for key in theirs | ours if theirs.get(key) != ours.get(key)]:
            raise ValueError(f"the exact search ran with another {keys[0]}")
        if item.id not in self._lines:
            return None
        if (line := self._lines[item.id])["prompt"] != item.prompt:
            raise ValueError("the exact search ran on another prompt")
        if not line["outputs"]:
            return None
        exact, own = line["outputs"][0], item.outputs[0]["logprob"]
        if abs(exact["score"] - exact["logprob"]) > tolerance(exact["score"]):
            raise ValueError("the exact search's score is not its log-probability, as happens with a forced token")
        reach = own + tolerance(own)
        if exact["token_ids"] == item.outputs[0]["token_ids"]:  # half precision can score one output in two ways
            reach = exact["score"] + tolerance(own)
        if reach < exact["score"]:
            return self._verdict == "beaten"
        return self._verdict == ("proved_best" if reach >= exact["extras"]["bound"] else "undecided")


def _problem(run: Any) -> dict[str, Any]:
    """The config keys that decide which outputs exist, and how likely they are."""
    config = without_later_defaults(run["config"])
    keys = {f"{part}.{key}": value for part in ("model", "generation") for key, value in config[part].items()}
    keys |= {f"data.{key}": config["data"][key] for key in ("template", "messages")}
    return {key: value for key, value in keys.items() if key not in _INCIDENTAL}


class Coverage(Metric):
    """The share of a record's phrases, read as `ConstrainedBeam` reads them, that are in the first output.

    It compares whole words without case, and English ones by their Porter stems: "dancing" covers "dance".
    """

    unit = "%"
    meaning = "required phrases that are in the output"
    definition = 2

    def __init__(self, field: str, pattern: str | None = None) -> None:
        check_field(field, pattern)
        self._field, self._pattern, self._stemmer = field, pattern, Stemmed(punctuation=True)

    def statistics(self, item: Item) -> float | None:
        phrases, text = phrases_in(item.record, self._field, self._pattern), self._stems(item.text)
        return fmean(self._stems(phrase) in text for phrase in phrases) if phrases else None

    def _stems(self, text: object) -> str:
        if not isinstance(text, str):
            raise TypeError(f"coverage needs phrases that are text, not {text!r}")
        return f" {' '.join(self._stemmer.tokenize(text))} "


class NBestChrF(Metric):
    """The `mean` or the `best` (the oracle score) of the sentence chrF of each of a prompt's outputs."""

    needs_references = True
    meaning = "sentence chrF over a prompt's outputs, from 0 to 100"

    def __init__(self, of: str = "mean") -> None:
        from sacrebleu.metrics import CHRF

        self._of, self._chrf = checks.choice("of", of, ("mean", "best")), CHRF()

    def statistics(self, item: Item) -> float:
        scores = [self._chrf.sentence_score(text, item.references).score for text in item.texts or [""]]
        return fmean(scores) if self._of == "mean" else max(scores)
