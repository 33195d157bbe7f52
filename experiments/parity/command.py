"""`experiment=parity`: strategies, settings and models against HF `generate`, as a page and as JSON."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast

from tqdm import tqdm

from decodelab.engine.models.loading import resolve_device
from decodelab.experiments.config.errors import blaming_input, printable
from decodelab.experiments.config.settings import Invocation, ModelSettings
from decodelab.experiments.parity.case import Case
from decodelab.experiments.parity.plan import SECTIONS, Plan, make_plan
from decodelab.experiments.parity.records import StoredCase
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


class _Cell(NamedTuple):
    """A place in the report's matrix."""

    id: str
    model: ModelSettings
    strategy: str
    setting: str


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

    combinations = itertools.product(plan.models, plan.strategies, plan.settings)
    matrix = [_Cell(str(number), *combination) for number, combination in enumerate(combinations)]
    with tqdm(desc="checking against HF", total=len(matrix), initial=len(done), unit="case") as progress:
        for model in plan.models:
            if cells := [cell for cell in matrix if cell.model is model and cell.id not in done]:
                _check_model(plan, model, cells, folder, progress)
    cases = cast(list[StoredCase], list(folder.lines(cell.id for cell in matrix)))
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


def _check_model(plan: Plan, model: ModelSettings, cells: Sequence[_Cell], folder: RunFolder, progress: tqdm) -> None:
    """Speed and memory are measured once for each strategy, with the first setting."""
    with blaming_input():
        loaded = load(model, plan.engine)
    first_setting = next(iter(plan.settings))
    for cell in cells:
        case = Case(plan, model, loaded, cell.strategy, cell.setting).run(with_speed=cell.setting == first_setting)
        folder.add({"id": cell.id, **dataclasses.asdict(case), "error": case.error})
        progress.update()


def _summary(cases: Sequence[StoredCase]) -> list[str]:
    counts = Counter(case["verdict"] for case in cases)
    listed = ", ".join(f"{counts[name]} {label}" for name, label in _LABELS.items() if counts[name])
    sentences = [f"{len(cases)} case{'s' * (len(cases) > 1)}: {listed}."]
    if checked := sum(case["checked"] for case in cases):
        sentences.append(f"Excused as near ties: {sum(case['near_tie'] for case in cases)} of {checked} results.")
    prompts = agreeing = 0
    for case in cases:
        if (speed := case["speed"]) and speed["hf_equal_to_itself"] is not None:
            prompts += speed["prompts"]
            agreeing += speed["hf_equal_to_itself"]
    if prompts:
        sentences.append(f"Batched HF differs from HF on single prompts in {prompts - agreeing} of {prompts}.")
    return sentences


def _detail(case: StoredCase) -> str:
    """What a verdict rests on, in a few words."""
    counts = {
        "wrong": case["fault"],
        "excused": case["near_tie"],
        "equal": case["equal"],
        "unlike HF's nearest": case["different"],
    }
    parts = [f"{count} {words}" for words, count in counts.items() if count]
    if test := case["distribution"]:
        parts.append(f"p = {test['p_value']:.2g} on {test['draws']} draws")
    elif case["rescored"]:
        parts.append(f"{case['rescored']} with HF's log-probabilities")
    if case["skipped"]:
        parts.append(f"{len(case['skipped'])} skipped")
    return ", ".join(parts)


def _speed_up(case: StoredCase) -> str:
    speed = case["speed"]
    return f"; {speed['hf_seconds'] / speed['seconds']:.1f}x batched HF" if speed and speed["hf_seconds"] else ""


def _show(cases: Sequence[StoredCase], failed: Sequence[StoredCase]) -> None:
    strategy_width = max(len(case["strategy"]) for case in cases)
    setting_width = max(len(case["setting"]) for case in cases)
    for model, own in itertools.groupby(cases, lambda case: case["model"]):
        print(printable(f"\n{model}"))
        for case in own:
            names = f"{case['strategy']:<{strategy_width}}  {case['setting']:<{setting_width}}"
            print(f"  {names}  {_LABELS[case['verdict']]:<18} {_detail(case)}{_speed_up(case)}")
    for case in failed[:_PRINTED]:
        names = f"{case['strategy']}, {case['setting']}, {case['model']}"
        command = case["command"] if case["reason"] else case["differences"][0]["command"]
        print(printable(f"\n{names}: {case['error']}\n  {command}"))
