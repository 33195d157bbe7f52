"""One case of a parity report: a strategy with one setting on one model."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from decodelab import Engine, Greedy, Request, Result
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs.options import ENCODING_OPTIONS
from decodelab.engine.text.detokenizer import Detokenizer
from decodelab.experiments.config.settings import ModelSettings, build_callbacks, build_options, keeps_state
from decodelab.experiments.data import chat
from decodelab.experiments.hf.reference import HF, eager_attention
from decodelab.experiments.parity import sampling_test
from decodelab.experiments.parity.plan import Plan, is_likeliest
from decodelab.experiments.parity.records import CaseResult, Difference, DistributionTest, MarkedText, Skipped, Swapped
from decodelab.experiments.parity.speed import BATCH, Speed, hf_equal_to_itself, time_with_memory
from decodelab.experiments.parity.verdicts import Check, Parity, Verdict, has_run
from decodelab.experiments.runs.engine_cache import Loaded
from decodelab.experiments.runs.formats import finite_or_none
from decodelab.experiments.runs.identity import without_later_defaults

_TOKENS_PER_DRAW = 8  # at most: a cold sampler may never reach its effective draws
_WORST_FIRST: Sequence[Verdict] = ("fault", "near_tie", "different", "rescored", "equal")


class _Checked(NamedTuple):
    result: Result
    check: Check


class _Round(NamedTuple):
    checked: list[_Checked]
    skipped: list[Skipped]


class Case:
    def __init__(self, plan: Plan, model: ModelSettings, loaded: Loaded, strategy: str, setting: str) -> None:
        self._plan, self._loaded, self._engine = plan, loaded, loaded.engine
        self._model_name, self._strategy_name, self._setting_name = str(model.name), strategy, setting
        self._strategy, self._generation = plan.strategies[strategy], plan.settings[setting]
        self._why_plain = chat.why_no_template(model, self._engine.tokenizer, self._generation)
        self._prompts = {example.id: example.model_input(not self._why_plain) for example in plan.examples}

    def run(self, with_speed: bool) -> CaseResult:
        engine = self._engine
        case = CaseResult(
            model=self._model_name,
            strategy=self._strategy_name,
            setting=self._setting_name,
            dtype=self._loaded.dtype,
            decoding=repr(self._strategy),
            command=self._command(),
        )
        try:
            generation = self._with_bans()
            case = dataclasses.replace(case, generation=_stated(generation))
            given = self._options(generation)
            engine.stream(list(self._prompts.values()), self._strategy, seed=0, **given).close()
            options = Resolver(engine.model, engine.tokenizer)(given)
            parity = Parity(engine.model, self._strategy, options, engine.tokenizer, self._loaded.references)
        except (TypeError, ValueError) as error:  # this model cannot take the strategy or the setting
            return dataclasses.replace(case, reason=str(error))

        engine.clear_cache(keep_memory=True)  # so that the case alone, as its command runs it, gives the same
        first = self._round(parity, given, 0)
        case = dataclasses.replace(
            case, reference=repr(parity.reference), beyond_hf=parity.lacking, skipped=first.skipped
        )
        if not first.checked:
            return dataclasses.replace(case, reason=f"no prompt could run: {first.skipped[0].error}")
        checked, numbers = list(first.checked), itertools.count(1)
        while self._needs_more_draws(checked):
            checked += self._round(parity, given, next(numbers)).checked
        case = self._judged(case, checked)
        if with_speed and not any(one.result.error for one in first.checked):
            case = dataclasses.replace(case, speed=self._speed(parity, given, first.checked[:BATCH]))
        return case

    def _judged(self, case: CaseResult, checked: Sequence[_Checked]) -> CaseResult:
        """The worst verdict counts. A test of a sampler's distribution turns "rescored" into "equal", or a fault."""
        counts = Counter(one.check.verdict for one in checked)
        verdict, reason = min(counts, key=_WORST_FIRST.index), None
        test = _test_distribution(_draws(checked))
        if test and test.p_value < test.level:
            verdict, reason = "fault", f"{test.draws} draws do not follow HF's distribution: p = {test.p_value:.2g}"
        elif test and verdict == "rescored":
            verdict = "equal"
        differing = [one for one in checked if one.check.differs]
        differing.sort(key=lambda one: _WORST_FIRST.index(one.check.verdict))
        return dataclasses.replace(
            case,
            verdict=verdict,
            reason=reason,
            checked=len(checked),
            fault=counts["fault"],
            near_tie=counts["near_tie"],
            different=counts["different"],
            rescored=counts["rescored"],
            equal=counts["equal"],
            distribution=test,
            differences=[self._difference(one.result, one.check) for one in differing],
        )

    def _options(self, generation: dict[str, Any]) -> dict[str, Any]:
        given = build_options(generation)
        if self._why_plain:
            chat.check_plain(given, self._why_plain)
        return given if self._why_plain else chat.dated(given, self._plan.date)

    def _needs_more_draws(self, checked: Sequence[_Checked]) -> bool:
        if any(one.check.verdict == "fault" for one in checked):
            return False
        sample, wanted = _draws(checked), self._plan.draws
        return 0 < len(sample) < _TOKENS_PER_DRAW * wanted and sampling_test.effective(sample) < wanted

    def _command(self, prompt: str | None = None) -> str:
        return self._plan.command(self._model_name, self._strategy_name, self._setting_name, prompt)

    def _fresh_callbacks(self, given: dict[str, Any]) -> dict[str, Any]:
        """New instances, for one request, of the user's processors that may remember their calls."""
        return build_callbacks(self._generation) if keeps_state(given) else {}

    def _with_bans(self) -> dict[str, Any]:
        """A token and a pair of tokens from each greedy output; not the first token, which a model may force."""
        if not any(is_likeliest(*item) for item in self._generation.items()):
            return self._generation
        engine, words = self._engine, []
        given = self._options(self._generation | {"bad_words_ids": None})
        encoding = {name: given[name] for name in (*ENCODING_OPTIONS, "truncate_prompt") if name in given}
        probes = engine.generate(list(self._prompts.values())[:BATCH], Greedy(), max_new_tokens=5, **encoding)
        if prompts := [probe.prompt_ids for probe in probes if has_run(probe)]:
            options = Resolver(engine.model, engine.tokenizer)({"max_new_tokens": 5, "forced_eos_token_id": None})
            for (best,) in HF(engine.model, Greedy(), options).generate(prompts):
                words += [list(word) for word in (best.tokens[1:3], best.tokens[4:]) if word]
        return self._generation | {"bad_words_ids": words or None}

    def _round(self, parity: Parity, given: dict[str, Any], number: int) -> _Round:
        """A sampler draws anew in each round.

        All prompts are decoded, whichever are checked: rounding, and some faults, depend on the neighbours.
        """
        requests = [
            Request(prompt, id=f"{id}/{number}", trace=True, **self._fresh_callbacks(given))
            for id, prompt in self._prompts.items()
        ]
        results = self._engine.generate(requests, self._strategy, seed=self._plan.seed, **given)
        named = [dataclasses.replace(result, id=id) for id, result in zip(self._prompts, results, strict=True)]
        chosen = [result for result in named if result.id in self._plan.checked]
        with eager_attention(self._engine.model):
            checked = [_Checked(result, parity.check(result)) for result in chosen if has_run(result)]
        return _Round(checked, [Skipped(result.id, result.error) for result in chosen if not has_run(result)])

    def _difference(self, result: Result, check: Check) -> Difference:
        index = check.output
        ours = list(result.outputs[index].token_ids) if index < len(result.outputs) else None
        theirs = list(check.reference[index].tokens) if index < len(check.reference) else None
        marked = None if check.step is None else check.step - 1
        if ours is not None and theirs is not None and ours != theirs:
            marked = _common_prefix(ours, theirs)
        swapped = None
        if (paths := check.swapped) and ours is not None and list(paths.ours) != ours[: check.step]:
            swapped = Swapped(
                ours=self._text(result, paths.ours, len(paths.ours) - 1),
                hf=self._text(result, paths.hf, len(paths.hf) - 1),
            )
        return Difference(
            id=result.id,
            prompt=self._plan.examples[int(result.id)].prompt,
            verdict=check.verdict,
            reason=check.reason,
            output=index,
            step=check.step,
            margin=finite_or_none(check.margin),
            allowed=finite_or_none(check.allowed),
            ours=None if ours is None else self._text(result, ours, marked),
            hf=None if theirs is None else self._text(result, theirs, marked),
            swapped=swapped,
            command=self._command(result.id),
        )

    def _text(self, result: Result, tokens: Sequence[int], marked: int | None) -> MarkedText:
        prompt = [] if self._engine.model.config.is_encoder_decoder else result.prompt_ids
        return MarkedText(list(tokens), marked, in_three_parts(self._engine.tokenizer, tokens, marked, prompt))

    def _speed(self, parity: Parity, given: dict[str, Any], batch: Sequence[_Checked]) -> Speed:
        """Ours is a new engine, whose pool is counted. HF is timed only if it has the algorithm."""
        model, prompts = self._engine.model, [one.result.prompt_ids for one in batch]
        given = {name: value for name, value in given.items() if name not in ENCODING_OPTIONS}  # the prompts are ids
        with Engine(model, self._engine.tokenizer, **dataclasses.asdict(self._plan.engine)) as engine:

            def generate() -> None:
                engine.clear_cache(keep_memory=True)
                requests = [Request(prompt, **self._fresh_callbacks(given)) for prompt in prompts]
                engine.generate(requests, self._strategy, seed=self._plan.seed, **given)

            ours = time_with_memory(model.device, generate)
        theirs = time_with_memory(model.device, partial(parity.hf.generate, prompts)) if parity.exact else None
        checks = [one.check for one in batch]
        return Speed(
            prompts=len(prompts),
            seconds=ours.seconds,
            peak_bytes=ours.peak_bytes,
            hf_seconds=theirs.seconds if theirs else None,
            hf_peak_bytes=theirs.peak_bytes if theirs else None,
            hf_equal_to_itself=hf_equal_to_itself(parity, theirs.result, checks) if theirs else None,
        )


def in_three_parts(tokenizer: Any, tokens: Sequence[int], marked: int | None, prompt: Sequence[int] = ()) -> list[str]:
    """The text before the marked token, its own, and the rest. Special tokens show, since one may be the difference."""
    cursor = Detokenizer(tokenizer, skip_special_tokens=False).after(prompt)

    def decode(size: int | None) -> str:
        return cursor.rest(tokens[:size])

    text = decode(None)
    start = end = len(text)
    if marked is not None:
        start, end = (_common_prefix(text, decode(size)) for size in (marked, marked + 1))
        end = max(end, start + 1)  # a token may hold just some bytes of a character
    return [text[:start], text[start:end], text[end:]]


def _common_prefix(one: Sequence[object], other: Sequence[object]) -> int:
    """Its length."""
    differing = (index for index, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differing, min(len(one), len(other)))


def _stated(generation: dict[str, Any]) -> dict[str, object]:
    """The settings that are in use."""
    section = without_later_defaults({"generation": generation})["generation"]
    return {key: value for key, value in section.items() if value and key != "defaults"}


def _draws(checked: Sequence[_Checked]) -> list[sampling_test.Draw]:
    return [draw for one in checked for draw in one.check.draws]


def _test_distribution(sample: Sequence[sampling_test.Draw]) -> DistributionTest | None:
    size = sampling_test.effective(sample)
    if size < sampling_test.FEWEST_DRAWS:
        return None
    return DistributionTest(size, sampling_test.p_value(sample), sampling_test.LEVEL)
