"""The main job: decode a file of prompts, check the first of them against HF, and write it all down."""

import dataclasses
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tqdm import tqdm

from decodelab import Engine, Request, Result, Strategy
from decodelab.engine import checks
from decodelab.engine.options import Options, checked_options
from decodelab.engine.resolve import Resolver
from decodelab.experiments import environment, shipped, summary
from decodelab.experiments.data import Text, read_prompts
from decodelab.experiments.errors import blaming_input
from decodelab.experiments.folder import RunFolder
from decodelab.experiments.measure import timed
from decodelab.experiments.parity import VERDICTS, Check, Parity
from decodelab.experiments.reference import eager_attention
from decodelab.experiments.settings import (
    DataSettings,
    EngineSettings,
    Invocation,
    ModelSettings,
    ParitySettings,
    build_strategy,
)

_DECIDING = ("decoding", "model", "generation", "seed")  # with the prompts, these decide the outputs
_TIMED_PROMPTS = 16  # one batch for HF
_REPORTED_PROMPTS = 200


@dataclasses.dataclass(frozen=True)
class _Run:
    config: dict[str, Any]
    engine: Engine
    strategy: Strategy
    given: dict[str, Any]  # the options as the engine gets them
    options: Options  # and as it resolves them
    texts: list[Text]
    chat: bool
    check_limit: int
    folder: RunFolder

    def generate(self, requests: Sequence[Request], on_result: Callable[[Result], None] | None = None) -> list[Result]:
        return self.engine.generate(
            requests, self.strategy, seed=self.config["seed"], on_result=on_result, **self.given
        )

    def line(self, result: Result) -> dict[str, Any]:
        outputs = [dataclasses.asdict(output) for output in result.outputs]
        return {"id": result.id, "prompt": self.texts[int(result.id)], "outputs": outputs, "error": result.error}


def run(invocation: Invocation) -> bool:
    """Returns whether the run is sound: no parity fault, and not every prompt failed."""
    with blaming_input():
        job = _prepare(invocation)
        job.folder.start()
    seconds, results = _decode(job)
    job.folder.write_outputs(map(job.line, results))

    good = [result for result in results if not result.error]
    metrics = {
        "experiment": "decode",
        "config": job.config,
        **environment.describe(job.engine.model.device),
        "strategy": repr(job.strategy),
        "chat_template": job.chat,
        "eos_token_id": list(job.options.eos),
        "model_settings_not_applied": shipped.not_applied(job.engine.model, job.config),
        "prompts": len(results),
        "errors": len(results) - len(good),
        "generated_tokens": sum(len(output.token_ids) for result in good for output in result.outputs),
        "finish_reasons": Counter(result.outputs[0].finish_reason for result in good),
        "seconds": seconds,
        "engine": dataclasses.asdict(job.engine.stats),
    }
    checked = [result for result in results[: job.check_limit] if result.stats.time_to_first_token is not None]
    found, comparison = _compare(job, checked)
    metrics |= comparison

    by_id = {check.id: check for check in found}
    shown = sorted(results, key=lambda r: not (r.id in by_id and by_id[r.id].verdict == "fault"))[:_REPORTED_PROMPTS]
    job.folder.finish(
        metrics,
        "decode.html",
        facts=summary.facts(metrics),
        lines=[job.line(result) for result in shown],
        checks=by_id,
        decode=lambda tokens: job.engine.tokenizer.decode(tokens, skip_special_tokens=True),
    )
    summary.show(metrics, map(job.line, results), job.folder.path)
    return bool(good) and not any(check.verdict == "fault" for check in found)


def _prepare(invocation: Invocation) -> _Run:
    """All that can be checked without the model is checked before it loads."""
    invocation.reads_only([*_DECIDING, "data", "engine", "parity"])
    config, model = invocation.config, invocation.section("model", ModelSettings)
    pool, parity = invocation.section("engine", EngineSettings), invocation.section("parity", ParitySettings)
    checks.integer("seed", config.get("seed"), 0)
    build_strategy(invocation.mapping("decoding"))
    Options(**_options(invocation.mapping("generation")))
    texts = read_prompts(invocation.section("data", DataSettings))
    folder = RunFolder(invocation.folder, [[config[key] for key in _DECIDING], texts])

    engine = Engine.from_pretrained(
        str(model.name), dtype=model.dtype, device=model.device, revision=model.revision, **dataclasses.asdict(pool)
    )
    if engine.tokenizer is None:
        raise ValueError(f"model.name: the folder {model.name} holds no tokenizer")
    if not engine.tokenizer.chat_template and not all(isinstance(text, str) or not text for text in texts):
        raise ValueError(f"the prompts are chat messages, and {model.name} has no chat template")
    if config["generation"]["defaults"] == "model":
        config = shipped.applied(engine.model, config, invocation.overridden)
    given, strategy = _options(config["generation"]), build_strategy(config["decoding"])
    options = Resolver(engine.model, engine.tokenizer)(given)
    engine.stream([texts[0]], strategy, seed=0, **given).close()  # checks the strategy against the options
    for stop in (stop for stop in options.stop_strings if "\\n" in stop):
        tqdm.write(f"note: the stop string {stop} holds a backslash and an n, not a line break", sys.stderr)
    chat = model.chat_template and bool(engine.tokenizer.chat_template)
    limit = parity.count(len(texts), invocation.sweep)
    config = {**config, "parity": {"limit": limit if parity.limit == "auto" else parity.limit}}
    return _Run(config, engine, strategy, given, options, texts, chat, limit, folder)


def _options(generation: dict[str, Any]) -> dict[str, Any]:
    """In the config, null leaves a value to the model, or off."""
    if generation.get("defaults") not in ("none", "model"):
        raise ValueError(f"generation.defaults must be none or model, not {generation.get('defaults')!r}")
    if isinstance(words := generation.get("bad_words"), str) and os.path.isfile(words):
        raise ValueError(f"generation.bad_words takes the words themselves, as in [one,two], and {words} is a file")
    for name in ("trace", "output_scores", "output_logits"):
        if name in generation:
            raise ValueError(f"generation.{name} is not supported: a run does not store it")
    return checked_options(
        {name: value for name, value in generation.items() if name != "defaults" and value is not None}
    )


def _decode(job: _Run) -> tuple[float, list[Result]]:
    requests = [
        Request(
            [{"role": "user", "content": text}] if job.chat and text and isinstance(text, str) else text,
            trace=index < job.check_limit,
        )
        for index, text in enumerate(job.texts)
    ]
    with tqdm(total=len(requests), desc="decoding", unit="prompt") as progress:

        def keep(result: Result) -> None:
            job.folder.add(job.line(result))
            progress.update()

        return timed(job.engine.model.device, lambda: job.generate(requests, keep))


def _compare(job: _Run, results: Sequence[Result]) -> tuple[list[Check], dict[str, Any]]:
    """The checks, and the `parity` and `speed` entries of the metrics."""
    if not results:
        return [], {"parity": None, "speed": None}
    model = job.engine.model
    parity = Parity(model, job.strategy, job.options, job.engine.tokenizer)
    with eager_attention(model):
        found = [parity.check(result) for result in tqdm(results, desc="checking against HF", unit="prompt")]
    report = {
        "reference": repr(parity.reference),
        "same_algorithm": parity.exact,
        "beyond_hf": parity.lacking,
        "checked": len(found),
        **{str(verdict): sum(check.verdict == verdict for check in found) for verdict in VERDICTS},
        "differences": [
            {
                "id": check.id,
                "verdict": check.verdict,
                "reason": check.reason,
                "hf": [h.tokens for h in check.reference],
            }
            for check in found
            if check.verdict not in ("equal", "rescored")
        ],
    }
    races = parity.exact and not any(result.error for result in results)
    return found, {"parity": report, "speed": _race(job, parity, results, found) if races else None}


def _race(job: _Run, parity: Parity, results: Sequence[Result], found: Sequence[Check]) -> dict[str, Any]:
    """Both sides on the same batch of prompts. On a GPU each runs once before, to compile and plan."""
    model, prompts = job.engine.model, [result.prompt_ids for result in results[:_TIMED_PROMPTS]]
    for _ in tqdm(range(2 if model.device.type == "cuda" else 1), desc="timing against batched HF", unit="round"):
        ours, _ = timed(model.device, lambda: job.generate([Request(prompt) for prompt in prompts]))
        theirs, batched = timed(model.device, lambda: parity.hf.generate(prompts))
    agreeing = sum(
        [one.tokens for one in together[: len(alone.reference)]] == [one.tokens for one in alone.reference]
        for together, alone in zip(batched, found, strict=False)
    )
    return {
        "prompts": len(prompts),
        "seconds": ours,
        "hf_seconds": theirs,
        "hf_equal_to_itself": None if parity.random else agreeing,
    }
