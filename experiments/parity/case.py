"""One case of a parity report: a strategy with one setting on one model."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from decodelab import Engine, Greedy, Request, Result
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import ENCODING_OPTIONS
from decodelab.engine.text.detokenizer import Detokenizer
from decodelab.experiments.config.settings import ModelSettings, build_callbacks, build_options, keeps_state
from decodelab.experiments.data import chat
from decodelab.experiments.hf.reference import HF, eager_attention
from decodelab.experiments.parity import sampling_test
from decodelab.experiments.parity.plan import Plan, is_likeliest
from decodelab.experiments.parity.verdicts import Check, Parity
from decodelab.experiments.runs.engine_cache import Loaded
from decodelab.experiments.runs.identity import without_later_defaults
from decodelab.experiments.runs.timing import CpuMemory, GpuMemory, timed

_BATCH = 16  # the most prompts that HF gets at once
_TOKENS_PER_DRAW = 8  # at most: a cold sampler may never reach its effective draws
_WORST_FIRST: Sequence[str] = ("fault", "near_tie", "different", "rescored", "equal")


class Case:
    def __init__(self, plan: Plan, model: ModelSettings, loaded: Loaded, strategy: str, setting: str) -> None:
        self._plan, self._loaded, self._engine = plan, loaded, loaded.engine
        self._names = {"model": str(model.name), "strategy": strategy, "setting": setting}
        self._strategy, self._generation = plan.strategies[strategy], plan.settings[setting]
        self._why_plain = chat.why_no_template(model, self._engine.tokenizer, self._generation)
        self._prompts = {example.id: example.model_input(not self._why_plain) for example in plan.examples}

    def run(self, race: bool) -> dict[str, Any]:
        """The case's line of `outputs.jsonl`; docs/parity.md lists its fields."""
        engine = self._engine
        line: dict[str, Any] = {**self._names, "dtype": self._loaded.dtype, "decoding": repr(self._strategy)}
        line["verdict"] = "not_checked"
        line |= {"reason": None, "checked": 0, **dict.fromkeys(_WORST_FIRST, 0), "distribution": None, "speed": None}
        line |= {"reference": None, "beyond_hf": [], "command": self._command(), "skipped": [], "differences": []}
        line["generation"] = {}
        try:
            generation = self._with_bans()
            stated = without_later_defaults({"generation": generation})["generation"]
            line["generation"] = {key: value for key, value in stated.items() if value and key != "defaults"}
            given = self._options(generation)
            engine.stream(list(self._prompts.values()), self._strategy, seed=0, **given).close()
            options = Resolver(engine.model, engine.tokenizer)(given)
            parity = Parity(engine.model, self._strategy, options, engine.tokenizer, self._loaded.references)
        except (TypeError, ValueError) as error:  # this model cannot take the strategy or the setting
            return line | {"reason": str(error)}
        line |= {"reference": repr(parity.reference), "beyond_hf": parity.lacking}

        engine.clear_cache()  # so that the case alone, as its command runs it, gives the same
        ran, line["skipped"] = self._round(parity, given, 0)
        if not ran:
            return line | {"reason": f"no prompt could run: {line['skipped'][0]['error']}"}
        pairs, rounds = list(ran), itertools.count(1)
        sample = [draw for _, check in ran for draw in check.draws]
        while self._needs_more(sample) and all(check.verdict != "fault" for _, check in pairs):
            pairs += (more := self._round(parity, given, next(rounds))[0])
            sample += [draw for _, check in more for draw in check.draws]

        counts = Counter[str](check.verdict for _, check in pairs)
        line |= {"checked": len(pairs), **counts, "verdict": next(name for name in _WORST_FIRST if counts[name])}
        if (size := sampling_test.effective(sample)) >= sampling_test.FEWEST_DRAWS:
            line["distribution"] = {
                "draws": size,
                "p_value": (p := sampling_test.p_value(sample)),
                "level": sampling_test.LEVEL,
            }
            if p < sampling_test.LEVEL:
                line |= {
                    "verdict": "fault",
                    "reason": f"{size} draws do not follow HF's distribution: p = {p:.2g}",
                }
            elif line["verdict"] == "rescored":
                line["verdict"] = "equal"
        differing = [pair for pair in pairs if pair[1].verdict not in ("equal", "rescored")]
        differing.sort(key=lambda pair: _WORST_FIRST.index(pair[1].verdict))
        line["differences"] = [self._difference(*pair) for pair in differing]
        if race and not any(result.error for result, _ in ran):
            line["speed"] = self._race(parity, given, ran[:_BATCH])
        return line

    def _options(self, generation: dict[str, Any]) -> dict[str, Any]:
        given = build_options(generation)
        if self._why_plain:
            chat.check_plain(given, self._why_plain)
        return given if self._why_plain else chat.dated(given, self._plan.date)

    def _needs_more(self, sample: Sequence[sampling_test.Draw]) -> bool:
        return (
            0 < len(sample) < _TOKENS_PER_DRAW * self._plan.draws and sampling_test.effective(sample) < self._plan.draws
        )

    def _command(self, prompt: str | None = None) -> str:
        return self._plan.command(**self._names, prompt=prompt)

    def _own(self, given: dict[str, Any]) -> dict[str, Any]:
        """New instances, for one request, of the user's processors that may remember their calls."""
        return build_callbacks(self._generation) if keeps_state(given) else {}

    def _with_bans(self) -> dict[str, Any]:
        """A token and a pair of tokens from each greedy output; not the first token, which a model may force."""
        if not any(is_likeliest(*item) for item in self._generation.items()):
            return self._generation
        engine, words = self._engine, []
        given = self._options(self._generation | {"bad_words_ids": None})
        encoding = {name: given[name] for name in (*ENCODING_OPTIONS, "truncate_prompt") if name in given}
        probes = engine.generate(list(self._prompts.values())[:_BATCH], Greedy(), max_new_tokens=5, **encoding)
        if prompts := [probe.prompt_ids for probe in probes if _ran(probe)]:
            options = Resolver(engine.model, engine.tokenizer)({"max_new_tokens": 5, "forced_eos_token_id": None})
            outputs = [best.tokens for (best,) in HF(engine.model, Greedy(), options).generate(prompts)]
            words = [list(word) for tokens in outputs for word in (tokens[1:3], tokens[4:]) if word]
        return self._generation | {"bad_words_ids": words or None}

    def _round(
        self, parity: Parity, given: dict[str, Any], number: int
    ) -> tuple[list[tuple[Result, Check]], list[dict[str, Any]]]:
        """The checked results, and the prompts that could not run. A sampler draws anew in each round.

        All prompts are decoded, whichever are checked: rounding, and some faults, depend on the neighbours.
        """
        requests = [
            Request(prompt, id=f"{id}/{number}", trace=True, **self._own(given)) for id, prompt in self._prompts.items()
        ]
        results = self._engine.generate(requests, self._strategy, seed=self._plan.seed, **given)
        named = [dataclasses.replace(result, id=id) for id, result in zip(self._prompts, results, strict=True)]
        chosen = [result for result in named if result.id in self._plan.checked]
        with eager_attention(self._engine.model):
            pairs = [(result, parity.check(result)) for result in chosen if _ran(result)]
        return pairs, [{"id": result.id, "error": result.error} for result in chosen if not _ran(result)]

    def _difference(self, result: Result, check: Check) -> dict[str, Any]:
        ours, theirs = (
            list(outputs[check.output]) if check.output < len(outputs) else None
            for outputs in ([output.token_ids for output in result.outputs], [one.tokens for one in check.reference])
        )
        marked = None if check.step is None else check.step - 1
        if ours is not None and theirs is not None and ours != theirs:
            marked = _shared(ours, theirs)
        swapped = None
        if check.swapped and ours is not None and list(check.swapped[0]) != ours[: check.step]:
            swapped = {
                side: self._text(result, path, len(path) - 1)
                for side, path in zip(("ours", "hf"), check.swapped, strict=True)
            }
        return {
            "id": result.id,
            "prompt": self._plan.examples[int(result.id)].prompt,
            "verdict": check.verdict,
            "reason": check.reason,
            "output": check.output,
            "step": check.step,
            "margin": check.margin if check.margin is not None and math.isfinite(check.margin) else None,
            "allowed": check.allowed if check.allowed is not None and math.isfinite(check.allowed) else None,
            "ours": None if ours is None else self._text(result, ours, marked),
            "hf": None if theirs is None else self._text(result, theirs, marked),
            "swapped": swapped,
            "command": self._command(result.id),
        }

    def _text(self, result: Result, tokens: Sequence[int], marked: int | None) -> dict[str, Any]:
        prompt = [] if self._engine.model.config.is_encoder_decoder else result.prompt_ids
        text = in_three_parts(self._engine.tokenizer, tokens, marked, prompt)
        return {"token_ids": list(tokens), "marked": marked, "text": text}

    def _race(self, parity: Parity, given: dict[str, Any], pairs: Sequence[tuple[Result, Check]]) -> dict[str, Any]:
        """Both sides on one batch. HF races only if it has the algorithm."""
        model, prompts = self._engine.model, [result.prompt_ids for result, _ in pairs]
        given = {name: value for name, value in given.items() if name not in ENCODING_OPTIONS}  # the prompts are ids
        with Engine(model, self._engine.tokenizer, **dataclasses.asdict(self._plan.engine)) as engine:

            def ours() -> None:
                engine.clear_cache()
                requests = [Request(prompt, **self._own(given)) for prompt in prompts]
                engine.generate(requests, self._strategy, seed=self._plan.seed, **given)

            seconds, peak, _ = _measure(model.device, ours)
        speed: dict[str, Any] = {"prompts": len(prompts), "seconds": seconds, "peak_bytes": peak}
        speed |= dict.fromkeys(("hf_seconds", "hf_peak_bytes", "hf_equal_to_itself"))
        if parity.exact:
            speed["hf_seconds"], speed["hf_peak_bytes"], batched = _measure(
                model.device, lambda: parity.hf.generate(prompts)
            )
            if not parity.random:
                speed["hf_equal_to_itself"] = sum(
                    [one.tokens for one in together[: len(alone.reference)]] == [one.tokens for one in alone.reference]
                    for together, (_, alone) in zip(batched, pairs, strict=True)
                )
        return speed


def in_three_parts(tokenizer: Any, tokens: Sequence[int], marked: int | None, prompt: Sequence[int] = ()) -> list[str]:
    """The text before the marked token, its own, and the rest. Special tokens show, since one may be the difference."""
    cursor = Detokenizer(tokenizer, skip_special_tokens=False).after(prompt)

    def decode(size: int | None) -> str:
        return cursor.rest(tokens[:size])

    text = decode(None)
    start = end = len(text)
    if marked is not None:
        start, end = (_shared(text, decode(size)) for size in (marked, marked + 1))
        end = max(end, start + 1)  # a token may hold just some bytes of a character
    return [text[:start], text[start:end], text[end:]]


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of their common start."""
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


def _ran(result: Result) -> bool:
    return result.stats.time_to_first_token is not None


def _measure(device: torch.device, work: Callable[[], Any]) -> tuple[float, int, Any]:
    """Seconds, peak bytes beyond the weights, and the result. The first call counts memory, and warms the second."""
    if device.type == "cuda":
        gpu = GpuMemory(device)
        work()
        peak = gpu.allocated
    else:
        with CpuMemory() as cpu:
            work()
        peak = cpu.allocated
    seconds, result = timed(device, work)
    return seconds, peak, result
