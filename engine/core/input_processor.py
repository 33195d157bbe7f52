"""From the arguments of a call to requests. A wrong argument raises; a fault in one prompt fails only its own."""

import contextlib
import functools
import hashlib
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from decodelab.engine.base import checks
from decodelab.engine.base.errors import BadPrompt, no_tokenizer
from decodelab.engine.core.companions import Companions
from decodelab.engine.core.media_prompts import MediaPrompts, encode_for_all
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs import prompts
from decodelab.engine.inputs.batch_row import BatchRow
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.options import checked_options, merged
from decodelab.engine.inputs.request import Prompt, Request
from decodelab.engine.processors import hf_classes
from decodelab.engine.processors.params import NONE
from decodelab.engine.processors.processor import Processor
from decodelab.engine.processors.stop_strings import StopAutomaton, stop_matcher
from decodelab.engine.protocol.one_sample import one_sample_of
from decodelab.engine.protocol.strategy import Companion, Settings, Strategy, batches, identity, selects
from decodelab.engine.results.compute import meter_of, metered
from decodelab.engine.results.result import Stats
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.scheduling.pool_sizing import free_bytes
from decodelab.engine.scheduling.scheduler import MOST_ROWS
from decodelab.engine.text.detokenizer import Detokenizer

_ROW_BYTES = 4096  # at least, for a row's place in the tables, or for a sample's job and output


class InputProcessor:
    def __init__(self, tokenizer: Any, media: MediaPrompts) -> None:
        self._tokenizer, self._media = tokenizer, media

    def requests(
        self,
        model: Any,
        runner: Runner,
        companions: Companions,
        given: Sequence[Prompt | Request],
        strategy: Strategy | None,
        seed: int | None,
        options: Mapping[str, object],
        stats: Stats,
    ) -> list[OpenRequest]:
        """A request for each of the `given` prompts. `strategy`, `seed` and `options` are those of the whole call."""
        options = checked_options(options)
        batch = given[0].batch if given and isinstance(given[0], BatchRow) else None
        tokenizer = batch.tokenizer if batch else self._tokenizer
        resolve = Resolver(model, tokenizer)
        # Each of these is made once, and only if a request needs it.
        call_options = functools.cache(lambda: resolve(options))
        matcher = functools.cache(functools.partial(stop_matcher, tokenizer))
        detokenizer = functools.cache(functools.partial(Detokenizer, tokenizer))
        steppers = Steppers()
        requests = [one if isinstance(one, Request) else Request(one, id=str(i)) for i, one in enumerate(given)]
        ids = _request_ids(requests)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else checks.integer("seed", seed, 0)

        specs, all_encoded = [], []
        for one in (runner, *companions.runners):
            one.media.check_again()
        for index, (id, request) in enumerate(zip(ids, requests, strict=True)):
            own = resolve(merged(options, request.options)) if request.options else call_options()
            chosen, pinned, settings = steppers.checked(strategy if request.strategy is None else request.strategy)
            if own.keep_cache and not runner.cache.pools:
                raise ValueError('keep_cache has nothing to keep except under backend="paged"')
            others = companions.of(chosen, model, runner)
            spec = OpenRequest(
                index=index,
                id=id,
                request=request,
                strategy=chosen,
                samples=1,
                stepper=chosen,
                bounds=Bounds(rows=1),  # all three are set below, when the limit is known
                options=own,
                seed=_request_seed(seed, id, request) if pinned is None else pinned,
                settings=settings,
                tokenizer=tokenizer,
                runner=runner,
                companions=others,
                stats=stats,
                lockstep=batch if batch and batch.lockstep else None,
            )
            if tokenizer is not None:
                spec.detokenizer = detokenizer(own.skip_special_tokens)
            elif not own.skip_special_tokens:
                raise no_tokenizer("skip_special_tokens=False")
            if own.stop_strings:
                spec.stop_strings = matcher(own.stop_strings)
                spec.stops_on_host = () if isinstance(spec.stop_strings, StopAutomaton) else (spec.stop_strings,)
            _set_prompt(spec, self._media, model)
            encoded = [request.prompt]
            if not spec.error and (reason := _fault(spec)):
                spec.fail(reason)
            complete(spec, steppers, encoded)
            if not spec.error:  # or its companions' prompts may be missing
                prompts.check_used(request.options, encoded)
            specs.append(spec)
            all_encoded += encoded
        if not all(spec.error for spec in specs):
            prompts.check_used(options, all_encoded)
        hf_classes.check(specs)
        return specs


def complete(spec: OpenRequest, steppers: "Steppers", encoded: list[Prompt]) -> None:
    """Fit a request that has its prompt to its models and its strategy. Its companions' prompts join `encoded`."""
    if not spec.error:
        lengths = (_too_long(spec, whose, runner) for whose, runner in _models(spec).items())
        if reason := next(filter(None, lengths), None) or _prepare(spec, encoded):
            spec.fail(reason)
    if spec.media and not spec.error and (reason := encode_for_all(spec)):
        spec.fail(reason)
    if not spec.error:
        _fit_limit(spec)
    steppers.assign(spec)
    if reason := _too_wide(spec):
        spec.fail(reason)


def _request_ids(requests: list[Request]) -> list[str]:
    ids = [str(index) if request.id is None else request.id for index, request in enumerate(requests)]
    for id, count in Counter(ids).items():
        if count > 1:
            raise ValueError(f"{count} requests have the id {id!r}; a request without one has its position as id")
    return ids


def _request_seed(call_seed: int, id: str, request: Request) -> int:
    """A seed of 62 bits that depends on nothing else in the call. A row that is one sample gets that sample's."""
    id, sample = (str(request.prompt_number), request.sample) if isinstance(request, BatchRow) else (id, 0)
    digest = hashlib.blake2b(repr((call_seed, id)).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 2) + sample


def _set_prompt(spec: OpenRequest, media: MediaPrompts, model: Any) -> None:
    """Tokenise and truncate the request's prompt. Under an encoder, it becomes the request's source."""
    request, options = spec.request, spec.options
    try:
        if not media.read(spec, model):
            whole = media.token_ids(spec, model)
            spec.prompt = _fitted(spec, whole, _readers(spec))
            spec.truncated_tokens = len(whole) - len(spec.prompt)
        elif spec.media and _fitted(spec, spec.prompt, _readers(spec)) != spec.prompt:
            raise BadPrompt(f"the prompt is too long, and truncate_prompt cannot cut one with {spec.media.kind}")
    except BadPrompt as error:
        spec.fail(str(error))
    if options.decoder_start_token_id is not None and spec.prompt and not spec.media:
        spec.source = spec.prompt
        spec.prompt = request.decoder_prompt if isinstance(request, BatchRow) else [options.decoder_start_token_id]
    with contextlib.suppress(struct.error):  # such an id is outside any vocabulary
        spec.ids = packed(spec.source + spec.prompt if spec.source else spec.prompt)


def packed(ids: list[int]) -> np.ndarray:
    """`ids` as int32, three times as fast as numpy's own conversion."""
    return np.frombuffer(struct.Struct(f"{len(ids)}i").pack(*ids), np.int32)


def _readers(spec: OpenRequest) -> list[Runner]:
    """The models that get the request's own prompt."""
    given = spec.strategy.companions()
    apart = [name for name, one in given.items() if isinstance(one, Companion) and one.prompt is not None]
    return [spec.runner, *(runner for name, runner in spec.companions.items() if name not in apart)]


def _fitted(spec: OpenRequest, ids: list[int], readers: list[Runner]) -> list[int]:
    """A prompt cut to what all its readers hold, if the request asks for that."""
    side, new = spec.options.truncate_prompt, spec.options.max_new_tokens
    if side is None or not ids:
        return ids
    most = min(runner.model.context.tokens for runner in readers)
    try:
        return prompts.truncated(spec.tokenizer, ids, side, most if spec.runner.model.has_encoder else most - new)
    except BadPrompt as error:
        raise BadPrompt(f"max_new_tokens={new} leaves no room in the context of {most}: {error}") from error


def _fault(spec: OpenRequest) -> str | None:
    """What is wrong with the ids of the request's prompt, if anything."""
    prompt, vocab = spec.prompt_ids, spec.runner.model.input_vocab
    if not prompt:
        return None if spec.stand_ins else "the prompt is empty"
    ids = spec.ids[spec.stand_ins :][: len(prompt)] if len(spec.ids) else np.array(prompt, object)
    for token in (ids.min(), ids.max()):
        if not 0 <= token < vocab:
            return f"the prompt holds the token id {token}, outside the vocabulary (0 to {vocab - 1})"
    return None


def _models(spec: OpenRequest) -> dict[str, Runner]:
    """By what stands before "model" in a message."""
    return {"": spec.runner} | {f"{name} ": runner for name, runner in spec.companions.items()}


def _too_long(spec: OpenRequest, whose: str, runner: Runner) -> str | None:
    source, prompt = spec.input_of(runner)
    if spec.media and spec.media.kind == "audio":  # the context is the decoder's alone
        source = source[:0]
    most, note = runner.model.context
    context = f"the {whose}model's context of {most}{note}"
    if max(len(source), len(prompt)) > most:
        return f"the prompt's {max(len(source), len(prompt))} tokens exceed {context}"
    if len(prompt) == most and not spec.strategy._outruns_context:
        return f"the prompt's {most} tokens leave no room for a new one in {context}"
    return None


def _fit_limit(spec: OpenRequest) -> None:
    """An output ends at the model's context. That is not the last token that `forced_eos_token_id` means."""
    options, models = spec.options, _models(spec)
    rooms = {whose: one.model.context.tokens - len(spec.input_of(one)[1]) for whose, one in models.items()}
    whose = min(rooms, key=rooms.__getitem__)
    if (room := rooms[whose] + spec.strategy._outruns_context) >= options.max_new_tokens:
        return
    least = min(room, options.min_new_tokens)
    # It keeps their number, and so still takes its steps with its neighbours.
    unforced = options.forced_eos_token_id and (NONE,) * len(options.forced_eos_token_id)
    spec.options = replace(options, max_new_tokens=room, min_new_tokens=least, forced_eos_token_id=unforced)
    # The model itself could go on past a companion's context, or one with a note. And HF's result has no finish reason.
    most, note = models[whose].model.context
    if whose or note or isinstance(spec.request, BatchRow):
        spec.error_at_limit = f"an output has reached the {whose}model's context of {most}{note}"


def _too_wide(spec: OpenRequest) -> str | None:
    """Its rows and its samples take memory before any token does."""
    rows, device = spec.bounds.rows + spec.bounds.parked * batches(spec.stepper), spec.runner.model.device
    if rows > MOST_ROWS[device.type] and rows * _ROW_BYTES > free_bytes(device):
        return f"the free memory cannot hold the {rows:,} rows that {type(spec.strategy).__name__} asks for"
    if spec.samples > MOST_ROWS[device.type] and spec.samples * _ROW_BYTES > free_bytes(torch.device("cpu")):
        return f"the free memory cannot hold {spec.samples:,} samples"
    return None


def _prepare(spec: OpenRequest, encoded: list[Prompt]) -> str | None:
    """Run the strategy's own code for a request, and add its prompts to `encoded`. Returns any fault."""
    try:
        with metered(meter_of(spec)):
            spec.prepared = spec.strategy.prepare_request(spec.request, spec.tokenizer)
        if isinstance(spec.prepared, Settings):
            spec.settings = {**spec.settings, **spec.prepared}
        for name, given in spec.strategy.companions().items():
            if isinstance(given, Companion) and given.prompt is not None:
                if spec.media and spec.media.kind == "audio":
                    raise ValueError(f"the {name} prompt is tokens, and Whisper's encoder takes only audio")
                prompt = given.prompt(spec.request, list(spec.source or spec.root)[spec.stand_ins :])
                encoded.append(prompt)
                try:
                    ids = _fitted(spec, prompts.encode(spec.tokenizer, prompt, spec.options), [spec.companions[name]])
                except TypeError as error:  # it may come from a record
                    raise ValueError(f"the {name} prompt is no prompt: {error}") from error
                if not ids:
                    raise ValueError(f"the {name} prompt is empty")
                for token in (min(ids), max(ids)):
                    checks.integer(f"each id in the {name} prompt", token, 0, spec.runner.model.input_vocab - 1)
                spec.companion_ids[name] = ids if spec.source else ids + spec.prompt[len(spec.root) :]
                if reason := _too_long(spec, f"{name} ", spec.companions[name]):
                    return reason
    except ValueError as error:
        return f"{type(spec.strategy).__name__}: {error}"
    return None


class Steppers:
    """Looks at each strategy of a call once, so that one which has no hash stays equal to itself."""

    def __init__(self) -> None:
        self._checked: dict[int, tuple[Strategy, int | None, dict[str, float]]] = {}
        self._samples: dict[int, Strategy] = {}
        self._bounds: dict[tuple[int, int], Bounds] = {}

    def checked(self, given: object) -> tuple[Strategy, int | None, dict[str, float]]:
        if id(given) not in self._checked:
            self._checked[id(given)] = _checked_strategy(given)
        return self._checked[id(given)]

    def assign(self, spec: OpenRequest) -> None:
        """Say how many jobs it runs as, and what steps them."""
        strategy, options = spec.strategy, spec.options
        bounds = spec.bounds = self._bounds_of(strategy, options.max_new_tokens)
        shows_rows = options.output_scores or options.output_logits
        if shows_rows and (not bounds.as_in_hf or selects(strategy)):
            name = type(strategy).__name__
            raise ValueError(
                f"output_scores and output_logits follow HF's rows, which {name} does not keep; use logprobs"
            )
        hf_style = [one for one in options.logits_processor if not isinstance(one, Processor)]
        lockstep = shows_rows or hf_style or options.stopping_criteria or options.prefix_allowed_tokens_fn
        if bounds.independent and bounds.outputs > 1 and not lockstep:
            if id(strategy) not in self._samples:
                self._samples[id(strategy)] = one_sample_of(strategy, bounds)
            spec.samples, spec.stepper = bounds.outputs, self._samples[id(strategy)]
            spec.bounds = self._bounds_of(spec.stepper, options.max_new_tokens)
            if not spec.bounds.lanes or spec.bounds.outputs > 1:
                raise ValueError(f"{type(strategy).__name__}.one_sample must give a strategy with lanes and one output")

    def _bounds_of(self, strategy: Strategy, limit: int) -> Bounds:
        if (key := (id(strategy), limit)) not in self._bounds:
            if not isinstance(bounds := strategy.bounds(limit), Bounds):
                raise TypeError(f"{type(strategy).__name__}.bounds must return Bounds, not {bounds!r}")
            self._bounds[key] = bounds
        return self._bounds[key]


def checked_type(given: object) -> Strategy:
    if isinstance(given, type) and issubclass(given, Strategy):
        raise TypeError(f"strategy must be a Strategy, not its class: write {given.__name__}(), with any arguments")
    if not isinstance(given, Strategy):
        raise TypeError(f"strategy must be a Strategy, such as Greedy() or BeamHF(num_beams=4), not {given!r}")
    return given


def _checked_strategy(given: object) -> tuple[Strategy, int | None, dict[str, float]]:
    """The strategy without its seed and its numbers, and those."""
    strategy, seed = checked_type(given).split_seed()
    strategy, settings = strategy.split_settings()
    if strategy.capturable:
        # Its graphs are found again by equality, and hold its settings as they were.
        declared = getattr(strategy, "__dataclass_params__", None)
        if not (declared and declared.frozen and declared.eq):
            raise TypeError(f"{type(strategy).__name__} is capturable, so it must be a frozen dataclass")
        if identity(strategy) is None:
            raise TypeError(f"{type(strategy).__name__} is capturable, so its fields must be hashable")
    seed = seed if seed is None else checks.seed(seed)
    return strategy, seed, {name: float(value) for name, value in settings.items()}
