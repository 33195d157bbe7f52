"""The main experiment: decode a file of prompts, check the first of them against HF, and write it all down."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from decodelab import RequestStats, Result
from decodelab.engine.inputs.options import Options
from decodelab.experiments.config import model_defaults
from decodelab.experiments.config.errors import blaming_input, say
from decodelab.experiments.config.settings import Invocation
from decodelab.experiments.data.examples import Example
from decodelab.experiments.decode import finalize
from decodelab.experiments.decode.plan import make_plan
from decodelab.experiments.decode.run import DecodeRun, prepare
from decodelab.experiments.metrics.cost import model_size
from decodelab.experiments.parity import spot_check
from decodelab.experiments.parity.verdicts import Parity, has_run
from decodelab.experiments.runs import environment, resuming, traces
from decodelab.experiments.runs.formats import Attempt, OutputLine, Provenance, RunMetrics
from decodelab.experiments.runs.progress import Progress
from decodelab.live import Live

PROMPTS_IN_A_CALL = 4096  # the engine holds a call's requests and results, so this bounds the memory
_MEDIA_IN_A_CALL = 128  # each has megabytes of vectors, and all are encoded before the first result
_WARM_UP = 2  # prompts
_NOTE_EVERY = 1.0  # seconds; a kill loses at most so much of the time and counts of finished prompts

# They depend on a request's neighbours, and a line must be the same in a shard or after a resume.
_CIRCUMSTANTIAL = ("time_to_first_token", "cached_tokens")
_STATS = [field.name for field in dataclasses.fields(RequestStats) if field.name not in _CIRCUMSTANTIAL]
_NEVER_RAN = RequestStats(n=0, longest=0, prompt_tokens=0, cached_tokens=0, time_to_first_token=None)


class _Decoded(NamedTuple):
    progress: Progress
    """With that of earlier attempts."""
    traced: dict[str, Result]
    """The results that are to be checked against HF, by id."""


def run(invocation: Invocation) -> bool:
    """Returns whether the run is sound: no parity fault, and not every prompt failed."""
    with blaming_input():
        plan = make_plan(invocation)
        folder = plan.folder
        resuming.take_over(folder, invocation)
        resuming.check_release(folder, invocation)
        retries = resuming.across_releases(invocation) and len(folder.done) < len(plan.examples)
        if folder.other_releases and (finished := folder.finished) and not retries:
            return finalize.leave(finished)
        prepared = prepare(invocation, plan)
        made_with = environment.describe(prepared.engine.model.device)
        progress = _begin_attempt(prepared, made_with)
    resumed = set(folder.done)
    decoded = _decode_rest(prepared, progress)
    to_check = _results_to_check(prepared, decoded.traced, resumed)
    if not folder.finished:
        folder.drop_scores()
    folder.write_outputs(folder.lines(example.id for example in plan.examples))

    model, shard = prepared.engine.model, plan.shard
    metrics: RunMetrics = {
        "experiment": "decode",
        "config": prepared.config,
        "overrides": list(invocation.overrides),
        **made_with,
        "attempts": folder.attempts(),
        "date": prepared.date.isoformat(),
        "strategy": repr(prepared.strategy),
        "chat_template": prepared.chat,
        "eos_token_id": list(prepared.options.eos),
        "model_settings_not_applied": model_defaults.not_applied(model, prepared.config),
        "model_size": model_size(model, prepared.strategy, plan.model.trust_remote_code),
        "shard": {"index": shard.index, "count": shard.count} if shard.count > 1 else None,
        "resumed": len(resumed),
        **decoded.progress.entries(),
        **_check_against_hf(prepared, to_check),
    }
    return finalize.complete(folder, metrics, plan.scorer)


def _begin_attempt(run: DecodeRun, made_with: Provenance) -> Progress:
    """Returns what earlier attempts have cost."""
    settled = Attempt(dtype=run.loaded.dtype, decoding=run.config["decoding"])
    resuming.check_settled(run.folder, settled)
    return run.folder.resume({**made_with, **settled, "date": run.date.isoformat()})


def _decode_rest(run: DecodeRun, progress: Progress) -> _Decoded:
    examples, done = run.plan.examples, run.folder.done
    if done:
        say(f"note: {len(done)} of {len(examples)} prompts are in the folder already")
    if not (run.plan.scorer.timed and progress.shared_cache):
        return _decode(run, [example for example in examples if example.id not in done], progress)
    say("note: decoding again for the time alone, as the earlier run shared its cache")
    again = _decode(run, examples, Progress(shared_cache=True))  # a time counts only once it is whole
    progress = dataclasses.replace(again.progress, shared_cache=False)
    run.folder.note(progress=progress)
    return _Decoded(progress, again.traced)


def _decode(run: DecodeRun, left: Sequence[Example], progress: Progress) -> _Decoded:
    if run.plan.scorer.timed:  # no job pays for the process's first call, and none gains from another's prompts
        run.generate([run.request(example) for example in left[:_WARM_UP] if not run.error_of(example)])
        run.engine.clear_cache(keep_memory=True)
    traced = dict[str, Result]()
    size = _MEDIA_IN_A_CALL if any(example.has_media for example in left) else PROMPTS_IN_A_CALL
    with Live(run.engine, len(run.plan.examples), len(left), _most_rows(run), run.report_progress) as live:
        for start in range(0, len(left), size):
            call = _call(run, left[start : start + size], progress, live)
            live.finish_call()
            progress = call.progress
            traced |= call.traced
    return _Decoded(progress, traced)


def _most_rows(run: DecodeRun) -> int | None:
    """For one prompt. A program or a search that parks rows may take any number of steps."""
    bounds = run.strategy.bounds(limit := run.options.max_new_tokens)
    return None if run.strategy.as_program() or bounds.parked else bounds.rows * limit


def _call(run: DecodeRun, examples: Sequence[Example], before: Progress, live: Live) -> _Decoded:
    """One call of the engine. Each prompt's line is stored as soon as it has finished."""
    sound = {}
    for example in examples:
        if error := run.error_of(example):
            run.folder.add(_line(run, example, None, error))
            live.finish_prompt()
        else:
            sound[example.id] = example
    requests = list(map(run.request, sound.values()))
    start = due = time.perf_counter()

    def note_progress() -> Progress:
        nonlocal due
        now = time.perf_counter()
        due = now + _NOTE_EVERY
        progress = before.plus(Progress.of_call(now - start, run.engine.stats, run.shares_cache))
        run.folder.note(progress=progress)
        return progress

    def keep(result: Result) -> None:
        if time.perf_counter() >= due:
            note_progress()
        run.folder.add(_line(run, sound[result.id], result))
        live.finish_prompt()

    results = run.generate(requests, keep)
    return _Decoded(note_progress(), _traced(run, results))


def _line(run: DecodeRun, example: Example, result: Result | None, error: str | None = None) -> dict[str, Any]:
    """What becomes an `OutputLine` once it is written."""
    stats = dataclasses.asdict(result.stats if result else _NEVER_RAN)
    return {
        "id": example.id,
        "prompt": example.prompt,
        "outputs": result.outputs if result else [],
        "error": result.error if result else error,
        "references": example.references,
        "record": example.record,
        "stats": {name: stats[name] for name in _STATS},
        **({"trace": traces.saved(result.trace)} if run.keeps_traces and result and result.trace else {}),
    }


def _traced(run: DecodeRun, results: Sequence[Result]) -> dict[str, Result]:
    return {result.id: result for result in results if has_run(result) and run.is_checked(result.id)}


def _results_to_check(run: DecodeRun, traced: dict[str, Result], resumed: set[str]) -> dict[str, Result]:
    """The stored outputs by id, in order. A folder need not keep traces, so resumed prompts are decoded for theirs."""
    examples = [example for example in run.plan.examples if run.is_checked(example.id) and not example.has_media]
    if untraced := [example for example in examples if example.id in resumed and example.id not in traced]:
        traced = traced | _traced(run, run.generate(list(map(run.request, untraced))))
    lines = run.folder.lines(example.id for example in examples if example.id in traced)
    return {line["id"]: spot_check.as_stored(traced[line["id"]], cast(OutputLine, line)) for line in lines}


def _check_against_hf(run: DecodeRun, by_id: dict[str, Result]) -> RunMetrics:
    """The entries `parity` and `speed`."""
    if not by_id:
        return {"parity": None, "speed": None}
    engine, results = run.engine, list(by_id.values())
    examples = [example for example in run.plan.examples if example.id in by_id]

    def parity(options: Options) -> Parity:
        return Parity(engine.model, run.strategy, options, engine.tokenizer, run.loaded.references)

    shared = parity(run.options)
    parities = [parity(run.options_of(example)) if example.options else shared for example in examples]
    found = spot_check.check(engine, results, parities)
    found = [spot_check.excused(one, run.folder.maker(one.id)) for one in found]
    one_batch = not any(example.options for example in examples) and not any(result.error for result in results)
    is_timed = shared.exact and one_batch and run.plan.shard.count == 1
    speed = spot_check.time_against_hf(engine, run.generate_from_ids, shared, results, found) if is_timed else None
    return {"parity": spot_check.describe(engine, results, found, parities), "speed": speed}
