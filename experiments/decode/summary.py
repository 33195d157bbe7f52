"""A decoding run in a few lines, for the terminal and the top of the report."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from decodelab.experiments.config.errors import printable
from decodelab.experiments.runs import attempts
from decodelab.experiments.runs.attempts import Mark
from decodelab.experiments.runs.folder import REPORT
from decodelab.experiments.runs.formats import OutputLine, ParityDifference, ParityEntry, RunMetrics, SpeedEntry
from decodelab.experiments.scoring import scores

_EXAMPLES = 3
_PROBLEMS = 5
_FLOAT32_ON_A_GPU = (
    "float32 is exact, but on a GPU several times slower than model.dtype=bfloat16 (or auto), "
    "in which the README's figures were measured"
)


class ScoreRow(NamedTuple):
    name: str
    figure: str
    remark: str


class Facts(NamedTuple):
    run: dict[str, str]
    scores: list[ScoreRow]
    caption: str
    """How to read the scores."""


def facts(metrics: RunMetrics) -> Facts:
    saved = scores.with_units(metrics)
    figures = scores.facts(saved)
    rows = [
        ScoreRow(name, figures[name], "; ".join(filter(None, [score["meaning"], score["signature"]])))
        for name, score in saved.items()
    ]
    has_intervals = any(score["low"] is not None for score in saved.values())
    caption = "over all prompts" + (", with 95% intervals in brackets" if has_intervals else "")
    return Facts(_run(metrics), rows, caption)


def differences(metrics: RunMetrics) -> list[ParityDifference]:
    return metrics["parity"]["differences"] if metrics["parity"] else []


def _run(metrics: RunMetrics) -> dict[str, str]:
    model, parity, speed = metrics["config"]["model"], metrics["parity"], metrics["speed"]
    template = ", with its chat template" if metrics["chat_template"] else ""
    dtype, device = model["dtype"], metrics["hardware"]["device"]
    lines = {
        "model": f"{model['name']}{template}, {dtype} on {device}",
        **({"precision": _FLOAT32_ON_A_GPU} if dtype == "float32" and not device.endswith("CPU") else {}),
        "strategy": metrics["strategy"],
        "decoded": f"{metrics['prompts'] - metrics['errors']:,} of {metrics['prompts']:,} prompts, "
        f"{metrics['generated_tokens']:,} tokens, in {metrics['seconds']:.1f} s",
        "parity": _parity(parity, speed) if parity else "not checked",
    }
    if speed:
        lines["speed"] = (
            f"{speed['hf_seconds'] / speed['seconds']:.1f}x batched HF on {speed['prompts']} prompts "
            f"({speed['seconds']:.2f} s against {speed['hf_seconds']:.2f} s, one timing each)"
        )
    if causes := metrics.get("slow_paths"):
        lines["slow paths"] = "; ".join(causes)
    if spent := metrics.get("user_seconds"):
        lines["your code"] = f"{min(1, spent / metrics['seconds']):.0%} of the decoding time ({spent:.1f} s)"
    if skipped := metrics["model_settings_not_applied"]:
        lines["not applied"] = "the model's " + ", ".join(f"{name}={value}" for name, value in skipped.items())
    if len(attempts.releases(attempts.workers([Mark.of(metrics)]))) > 1:
        lines["decoded by"] = "; ".join(
            f"{attempts.release(one['versions'])} (prompts {one['prompts']})" for one in metrics["attempts"]
        )
    if shard := metrics["shard"]:
        lines["shard"] = f"{shard['index']} of {shard['count']}, to be scored once merged"
    return lines


def _parity(parity: ParityEntry, speed: SpeedEntry | None) -> str:
    if parity["rescored"]:
        text = f"{parity['rescored']} of {parity['checked']} have HF's log-probabilities (draws differ)"
    else:
        peer = "HF generate" if parity["same_algorithm"] else f"HF's nearest strategy, {parity['reference']}"
        peer += "".join(f", without {name}" for name in parity["beyond_hf"])
        text = f"{parity['equal']} of {parity['checked']} equal to {peer}"
    rest = {
        "near ties": parity["near_tie"],
        "different, as they may be": parity["different"],
        "FAULTS": parity["fault"],
    }
    text += "".join(f"; {count} {label}" for label, count in rest.items() if count)
    if speed and speed["hf_equal_to_itself"] is not None:
        text += f" (batched HF equals itself on {speed['hf_equal_to_itself']} of {speed['prompts']})"
    return text


def show(metrics: RunMetrics, lines: Sequence[OutputLine], folder: Path) -> None:
    """`lines` are the run's first. Texts are shown as Python literals, so that none can steer the terminal."""
    for line in [line for line in lines if not line["error"]][:_EXAMPLES]:
        print(f"\n  {_short(line['prompt'])}\n    -> {_short(line['outputs'][0]['text'])}")
    print()
    for line in [line for line in lines if line["error"]][:_PROBLEMS]:
        print(printable(f"prompt {line['id']} failed: {line['error']}"))
    for difference in [one for one in differences(metrics) if one["reason"]][:_PROBLEMS]:
        print(f"prompt {difference['id']}, {difference['verdict'].replace('_', ' ')}: {difference['reason']}")
    _print_facts(facts(metrics), folder)


def _print_facts(facts: Facts, folder: Path) -> None:
    width = max(map(len, [*facts.run, *(score.name for score in facts.scores)])) + 1
    figure_width = max((len(score.figure) for score in facts.scores), default=0) + 1
    rows = list(facts.run.items())
    if facts.scores:
        rows += [("", ""), ("scores", facts.caption)]
        rows += [(score.name, f"{score.figure:<{figure_width}} {score.remark}") for score in facts.scores]
    for name, text in [*rows, ("", ""), ("results", f"{folder} (open {REPORT})")]:
        print(printable(f"{name:<{width}} {text}".rstrip()))


def _short(text: object) -> str:
    literal = repr(text)
    return literal if len(literal) <= 110 else literal[:107] + "..."
