"""`experiment=parity`: strategies, settings and models against HF `generate`, as a page and as JSON."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from decodelab.engine.models.loading import resolve_device
from decodelab.experiments.config.errors import blaming_input, printable
from decodelab.experiments.config.settings import Invocation, ModelSettings
from decodelab.experiments.parity.case import Case
from decodelab.experiments.parity.plan import SECTIONS, Plan, make_plan
from decodelab.experiments.runs import environment, resuming
from decodelab.experiments.runs.engine_cache import load
from decodelab.experiments.runs.fingerprint import plug_ins, weights
from decodelab.experiments.runs.folder import REPORT, RunFolder
from decodelab.experiments.runs.identity import without_later_defaults

_LABELS = {
    "equal": "equal",
    "near_tie": "near tie",
    "different": "no HF counterpart",
    "rescored": "rescored",
    "not_checked": "not checked",
    "fault": "FAULT",
}
_PRINTED = 5  # failed cases


def run(invocation: Invocation) -> bool:
    """Returns whether every case was checked, and none has a fault."""
    with blaming_input():
        plan = make_plan(invocation)
        config = {key: invocation.config[key] for key in ("experiment", *SECTIONS)}
        checkpoints = {str(model.name): weights(model) for model in plan.models}
        if missing := [name for name, found in checkpoints.items() if found[0] is None]:
            raise ValueError(f"cannot load the model {missing[0]!r}: no such folder or hub model")
        identity = {**without_later_defaults(config), "checkpoints": checkpoints, "strategies": list(plan.strategies)}
        identity |= {"prompts": [example.text for example in plan.examples], "plug-ins": plug_ins(config)}
        folder = RunFolder(invocation.folder, identity)
        resuming.check_release(folder, invocation)
        if folder.finished:  # whoever asks for a whole report again has changed the code that it checks
            folder.start()
        made_with, done = environment.describe(resolve_device(plan.models[0].device)), set(folder.done)
        plan = dataclasses.replace(plan, date=resuming.run_date(folder, invocation))
        folder.resume({**made_with, "date": plan.date.isoformat()})

    matrix = {str(i): case for i, case in enumerate(itertools.product(plan.models, plan.strategies, plan.settings))}
    with tqdm(desc="checking against HF", total=len(matrix), initial=len(done), unit="case") as progress:
        for model in plan.models:
            for line in _check(
                plan, model, {id: c[1:] for id, c in matrix.items() if c[0] is model and id not in done}
            ):
                folder.add(line)
                progress.update()
    cases = list(folder.lines(matrix))
    folder.write_outputs(cases)
    counts = Counter(case["verdict"] for case in cases)
    metrics = {
        "experiment": "parity",
        "config": {**config, "wandb": invocation.config["wandb"]},
        **made_with,
        "attempts": folder.attempts(),
        "date": plan.date.isoformat(),
        "checkpoints": checkpoints,
        "verdicts": {verdict: counts[verdict] for verdict in _LABELS},
        "cases": cases,
    }
    summary = _summary(cases)
    folder.finish(metrics, "parity.html", summary=summary, labels=_LABELS, detail=_detail, settings=list(plan.settings))

    failed = [case for case in cases if case["error"]]
    _show(cases, failed)
    print(f"\n{' '.join(summary)}\nreport: {folder.path / REPORT}")
    return not failed


def _check(plan: Plan, model: ModelSettings, cases: Mapping[str, tuple[str, str]]) -> Iterator[dict[str, Any]]:
    """Speed and memory are measured once for each strategy, with the first setting."""
    if not cases:
        return
    with blaming_input():
        loaded = load(model, plan.engine)
    for id, (strategy, setting) in cases.items():
        case = Case(plan, model, loaded, strategy, setting).run(race=setting == next(iter(plan.settings)))
        failed = case["verdict"] in ("fault", "not_checked")
        yield {"id": id, **case, "error": _cause(case)["reason"] if failed else None}


def _cause(case: Mapping[str, Any]) -> Mapping[str, Any]:
    """What has the `reason` and the `command` of a failed case."""
    return case if case["reason"] else case["differences"][0]


def _summary(cases: Sequence[Mapping[str, Any]]) -> list[str]:
    counts = Counter(case["verdict"] for case in cases)
    listed = ", ".join(f"{counts[name]} {label}" for name, label in _LABELS.items() if counts[name])
    sentences = [f"{len(cases)} case{'s' * (len(cases) > 1)}: {listed}."]
    if checked := sum(case["checked"] for case in cases):
        sentences.append(f"Excused as near ties: {sum(case['near_tie'] for case in cases)} of {checked} results.")
    if raced := [case["speed"] for case in cases if case["speed"] and case["speed"]["hf_equal_to_itself"] is not None]:
        prompts, agreeing = (sum(speed[key] for speed in raced) for key in ("prompts", "hf_equal_to_itself"))
        sentences.append(f"Batched HF differs from HF on single prompts in {prompts - agreeing} of {prompts}.")
    return sentences


def _detail(case: Mapping[str, Any]) -> str:
    """What a verdict rests on, in a few words."""
    words = {"fault": "wrong", "near_tie": "excused", "equal": "equal", "different": "unlike HF's nearest"}
    parts = [f"{case[verdict]} {word}" for verdict, word in words.items() if case[verdict]]
    if test := case["distribution"]:
        parts.append(f"p = {test['p_value']:.2g} on {test['draws']} draws")
    elif case["rescored"]:
        parts.append(f"{case['rescored']} with HF's log-probabilities")
    if case["skipped"]:
        parts.append(f"{len(case['skipped'])} skipped")
    return ", ".join(parts)


def _show(cases: Sequence[Mapping[str, Any]], failed: Sequence[Mapping[str, Any]]) -> None:
    wide = {key: max(len(case[key]) for case in cases) for key in ("strategy", "setting")}
    for model, own in itertools.groupby(cases, lambda case: case["model"]):
        print(printable(f"\n{model}"))
        for case in own:
            names = "  ".join(case[key].ljust(width) for key, width in wide.items())
            speed = case["speed"]
            race = (
                f"; {speed['hf_seconds'] / speed['seconds']:.1f}x batched HF" if speed and speed["hf_seconds"] else ""
            )
            print(f"  {names}  {_LABELS[case['verdict']]:<18} {_detail(case)}{race}")
    for case in failed[:_PRINTED]:
        names = f"{case['strategy']}, {case['setting']}, {case['model']}"
        print(printable(f"\n{names}: {case['error']}\n  {_cause(case)['command']}"))
