"""The main experiment: decode a file of prompts, check the first of them against HF, and write it all down."""

import dataclasses
import sys
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from decodelab import RequestStats, Result
from decodelab.engine.inputs.options import Options
from decodelab.experiments.config import model_defaults
from decodelab.experiments.config.errors import blaming_input
from decodelab.experiments.config.settings import Invocation
from decodelab.experiments.data.examples import Example
from decodelab.experiments.decode import finalize
from decodelab.experiments.decode.prepare import Job, make_plan, prepare
from decodelab.experiments.metrics.cost import model_size
from decodelab.experiments.parity import spot_check
from decodelab.experiments.parity.verdicts import Parity
from decodelab.experiments.runs import environment, resuming, traces
from decodelab.experiments.runs.progress import Progress

PROMPTS_IN_A_CALL = 4096  # the engine holds a call's requests and results, so this bounds the memory
_WARM_UP = 2  # prompts
_NOTE_EVERY = 1.0  # seconds; a kill loses at most so much of the time and counts of finished prompts

# They depend on a request's neighbours, and a line must be the same in a shard or after a resume.
_CIRCUMSTANTIAL = ("time_to_first_token", "cached_tokens")
_STATS = [field.name for field in dataclasses.fields(RequestStats) if field.name not in _CIRCUMSTANTIAL]


def run(invocation: Invocation) -> bool:
    """Returns whether the run is sound: no parity fault, and not every prompt failed."""
    with blaming_input():
        plan = make_plan(invocation)
        resuming.take_over(plan.folder, invocation)
        resuming.check_release(plan.folder, invocation)
        retries = resuming.across_releases(invocation) and len(plan.folder.done) < len(plan.examples)
        if plan.folder.other_releases and (finished := plan.folder.finished) and not retries:
            return finalize.leave(finished)
        job = prepare(invocation, plan)
        model, done = job.engine.model, set(job.folder.done)
        made_with = environment.describe(model.device)
        settled = {"dtype": job.loaded.dtype, "decoding": job.config["decoding"]}
        resuming.check_settled(job.folder, settled)
        saved = job.folder.resume(made_with | settled | {"date": job.date.isoformat()})
    progress, traced = _decode_rest(job, Progress.saved(saved) if saved else Progress())
    checked = [example for example in job.examples if int(example.id) < job.check_limit]
    if untraced := [example for example in checked if example.id in done and example.id not in traced]:
        traced |= _checked(job, job.generate(list(map(job.request, untraced))))  # a folder need not keep traces
    lines = job.folder.lines(example.id for example in checked if example.id in traced)
    stored = {line["id"]: spot_check.as_stored(traced[line["id"]], line) for line in lines}
    job.folder.write_outputs(job.folder.lines(example.id for example in job.examples))

    metrics = {
        "experiment": "decode",
        "config": job.config,
        "overrides": invocation.overrides,
        **made_with,
        "attempts": job.folder.attempts(),
        "date": job.date.isoformat(),
        "strategy": repr(job.strategy),
        "chat_template": job.chat,
        "eos_token_id": list(job.options.eos),
        "model_settings_not_applied": model_defaults.not_applied(model, job.config),
        "model_size": model_size(model, job.strategy, plan.model.trust_remote_code),
        "shard": vars(job.shard) if job.shard.count > 1 else None,
        "resumed": len(done),
        **vars(progress),
        **_compare(job, [(example, stored[example.id]) for example in checked if example.id in stored]),
    }
    return finalize.complete(job.folder, metrics, job.scorer)


def _decode_rest(job: Job, progress: Progress) -> tuple[Progress, dict[str, Result]]:
    if done := job.folder.done:
        print(f"note: {len(done)} of {len(job.examples)} prompts are in the folder already", file=sys.stderr)
    if not (job.scorer.timed and progress.shared_cache):
        return _decode(job, [example for example in job.examples if example.id not in done], progress)
    print("note: decoding again for the time alone, as the earlier run shared its cache", file=sys.stderr)
    progress, traced = _decode(job, job.examples, Progress(shared_cache=True))  # a time counts only once it is whole
    job.folder.note(progress=(progress := dataclasses.replace(progress, shared_cache=False)))
    return progress, traced


def _line(job: Job, example: Example, result: Result | None, error: str | None = None) -> dict[str, Any]:
    return {
        "id": example.id,
        "prompt": example.prompt,
        "outputs": result.outputs if result else [],
        "error": result.error if result else error,
        "references": example.references,
        "record": example.record,
        "stats": {name: getattr(result.stats, name) if result else 0 for name in _STATS},
        **({"trace": traces.saved(result.trace)} if job.keeps_traces and result and result.trace else {}),
    }


def _decode(job: Job, left: Sequence[Example], progress: Progress) -> tuple[Progress, dict[str, Result]]:
    """Returns the progress at the end, and the results that are to be checked."""
    traced: dict[str, Result] = {}
    if job.scorer.timed:  # no job pays for the process's first call, and none gains from another's prompts
        job.generate([job.request(example) for example in left[:_WARM_UP] if not job.fault(example)])
        job.engine.clear_cache()
    with tqdm(total=len(job.examples), initial=len(job.examples) - len(left), desc="decoding", unit="prompt") as bar:
        for start in range(0, len(left), PROMPTS_IN_A_CALL):
            progress, results = _call(job, left[start : start + PROMPTS_IN_A_CALL], progress, bar)
            traced |= _checked(job, results)
    return progress, traced


def _checked(job: Job, results: Sequence[Result]) -> dict[str, Result]:
    return {r.id: r for r in results if int(r.id) < job.check_limit and r.stats.time_to_first_token is not None}


def _call(job: Job, examples: Sequence[Example], before: Progress, bar: tqdm) -> tuple[Progress, list[Result]]:
    sound = {}
    for example in examples:
        if fault := job.fault(example):
            job.folder.add(_line(job, example, None, fault))
            bar.update()
        else:
            sound[example.id] = example
    requests = list(map(job.request, sound.values()))
    shared = job.loaded.jobs > 1 and job.config["engine"]["reuse"] and not job.scorer.timed
    start = due = time.perf_counter()

    def note() -> Progress:
        nonlocal due
        due = (now := time.perf_counter()) + _NOTE_EVERY
        job.folder.note(progress=(progress := before.plus(Progress.of_call(now - start, job.engine.stats, shared))))
        return progress

    def keep(result: Result) -> None:
        if time.perf_counter() >= due:
            note()
        job.folder.add(_line(job, sound[result.id], result))
        bar.update()

    results = job.generate(requests, keep)
    return note(), results


def _compare(job: Job, pairs: Sequence[tuple[Example, Result]]) -> dict[str, Any]:
    """The entries `parity` and `speed` of the metrics."""
    if not pairs:
        return {"parity": None, "speed": None}
    engine, results = job.engine, [result for _, result in pairs]

    def parity(options: Options) -> Parity:
        return Parity(engine.model, job.strategy, options, engine.tokenizer, job.loaded.references)

    shared = parity(job.options)
    parities = [parity(job.options_of(example)) if example.options else shared for example, _ in pairs]
    found = spot_check.check(engine, results, parities)
    found = [spot_check.excused(one, job.folder.maker(one.id)) for one in found]
    races = shared.exact and job.shard.count == 1 and not any(e.options or result.error for e, result in pairs)
    speed = spot_check.race(engine, job.generate_from_ids, shared, results, found) if races else None
    return {"parity": spot_check.describe(engine, results, found, parities), "speed": speed}
