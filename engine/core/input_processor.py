"""From the arguments of a call to jobs. A wrong argument raises; a fault in one prompt fails only that job."""

import contextlib
import functools
import hashlib
import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from decodelab.engine.base import checks
from decodelab.engine.base.errors import BadPrompt
from decodelab.engine.core.companions import Companions
from decodelab.engine.core.resolve_options import Resolver
from decodelab.engine.inputs import prompts
from decodelab.engine.inputs.batch_row import BatchRow
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.options import Options, checked_options, merged
from decodelab.engine.inputs.request import Prompt, Request
from decodelab.engine.processors import callbacks
from decodelab.engine.protocol.strategy import Companion, Strategy, identity, selects
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.job import Job
from decodelab.engine.text.detokenizer import Detokenizer


class InputProcessor:
    def __init__(self, tokenizer: Any, companions: Companions) -> None:
        self._tokenizer, self._companions = tokenizer, companions

    def jobs(
        self,
        model: Any,
        runner: Runner,
        given: Iterable[Prompt | Request] | str | Request,
        strategy: Strategy | None,
        seed: int | None,
        options: Mapping[str, object],
    ) -> list[Job]:
        """A job for each of the `given` prompts. `strategy`, `seed` and `options` are those of the whole call."""
        options = checked_options(options)
        resolve = Resolver(model, self._tokenizer)
        # Each of these is made once, and only if a request needs it.
        call_options = functools.cache(lambda: resolve(options))
        tokenizer_size = functools.cache(lambda: len(self._tokenizer))
        detokenizer = functools.cache(functools.partial(Detokenizer, self._tokenizer))
        listed = prompts.listed("prompts", given, (str, Request))
        requests = [one if isinstance(one, Request) else Request(one) for one in listed]
        ids = _request_ids(requests)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else checks.integer("seed", seed, 0)

        jobs, all_encoded = [], []
        for index, (id, request) in enumerate(zip(ids, requests, strict=True)):
            own = resolve(merged(options, request.options)) if request.options else call_options()
            chosen, pinned, settings = _checked_strategy(strategy if request.strategy is None else request.strategy)
            if own.keep_cache and not runner.cache.pools:
                raise ValueError('keep_cache has nothing to keep under backend="reference"')
            others = self._companions.of(chosen, model, runner)
            job = Job(
                index=index,
                id=id,
                request=request,
                strategy=chosen,
                bounds=_bounds(chosen, own),
                options=own,
                seed=_request_seed(seed, id) if pinned is None else pinned,
                settings=settings,
                tokenizer=self._tokenizer,
                runner=runner,
                companions=others,
            )
            if self._tokenizer is not None:
                job.detokenizer = detokenizer(own.skip_special_tokens)
            elif not own.skip_special_tokens:
                raise ValueError("skip_special_tokens=False needs a tokenizer: Engine(model, tokenizer)")
            if own.stop_strings:
                job.stop_strings = callbacks.stop_criterion(self._tokenizer, own.stop_strings, tokenizer_size())
            _set_prompt(job)
            encoded = [request.prompt]
            if not job.error and (reason := _fault(job) or _prepare(job, encoded)):
                job.fail(reason)
            if not job.error:  # or its companions' prompts may be missing
                prompts.check_used(request.options, encoded)
            jobs.append(job)
            all_encoded += encoded
        if not all(job.error for job in jobs):
            prompts.check_used(options, all_encoded)
        callbacks.check(jobs)
        return jobs


def _request_ids(requests: list[Request]) -> list[str]:
    ids = [str(index) if request.id is None else request.id for index, request in enumerate(requests)]
    for id, count in Counter(ids).items():
        if count > 1:
            raise ValueError(f"{count} requests have the id {id!r}; a request without one has its position as id")
    return ids


def _request_seed(call_seed: int, id: str) -> int:
    """A seed of 62 bits that depends on nothing else in the call."""
    digest = hashlib.blake2b(repr((call_seed, id)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 2


def _set_prompt(job: Job) -> None:
    """Tokenise and truncate the request's prompt. Under an encoder, it becomes the job's source."""
    request, options = job.request, job.options
    try:
        whole = prompts.encode(job.tokenizer, request.prompt, options)
        job.prompt = _fitted(job, whole, _readers(job))
        job.truncated_tokens = len(whole) - len(job.prompt)
    except BadPrompt as error:
        job.fail(str(error))
    if options.decoder_start_token_id is not None and job.prompt:
        job.source = job.prompt
        job.prompt = request.decoder_prompt if isinstance(request, BatchRow) else [options.decoder_start_token_id]
    with contextlib.suppress(struct.error):  # such an id is outside any vocabulary
        job.ids = _packed(job.source + job.prompt if job.source else job.prompt)


def _packed(ids: list[int]) -> np.ndarray:
    """`ids` as int32, three times as fast as numpy's own conversion."""
    return np.frombuffer(struct.Struct(f"{len(ids)}i").pack(*ids), np.int32)


def _readers(job: Job) -> list[Runner]:
    """The models that get the request's own prompt."""
    given = job.strategy.companions()
    apart = [name for name, one in given.items() if isinstance(one, Companion) and one.prompt is not None]
    return [job.runner, *(runner for name, runner in job.companions.items() if name not in apart)]


def _fitted(job: Job, ids: list[int], readers: list[Runner]) -> list[int]:
    """A prompt cut to what all its readers hold, if the request asks for that."""
    side, new = job.options.truncate_prompt, job.options.max_new_tokens
    if side is None or not ids:
        return ids
    most = min(runner.model.context.tokens for runner in readers)
    try:
        return prompts.truncated(job.tokenizer, ids, side, most if job.runner.model.has_encoder else most - new)
    except BadPrompt as error:
        raise BadPrompt(f"max_new_tokens={new} leaves no room in the context of {most}: {error}") from error


def _fault(job: Job) -> str | None:
    """Why the job's models cannot run its prompt, or None if they can."""
    prompt, vocab = job.prompt_ids, job.runner.model.input_vocab
    if not prompt:
        return "the prompt is empty"
    ids = job.ids[: len(prompt)] if len(job.ids) else np.array(prompt, object)
    for token in (ids.min(), ids.max()):
        if not 0 <= token < vocab:
            return f"the prompt holds the token id {token}, outside the vocabulary (0 to {vocab - 1})"
    models = [("", job.runner), *((f"{name} ", runner) for name, runner in job.companions.items())]
    return next(filter(None, (_too_long(job, whose, runner) for whose, runner in models)), None)


def _too_long(job: Job, whose: str, runner: Runner) -> str | None:
    source, prompt = job.input_of(runner)
    most, note = runner.model.context
    new = job.options.max_new_tokens
    limit = f"the {whose}model's context of {most}{note}"
    if len(source) > most:
        return f"the prompt's {len(source)} tokens exceed {limit}"
    if len(prompt) + new > most:
        start = "the start token" if len(source) and len(prompt) == 1 else f"the prompt's {len(prompt)} tokens"
        return f"{start} and max_new_tokens={new} exceed {limit}"
    return None


def _prepare(job: Job, encoded: list[Prompt]) -> str | None:
    """Run the strategy's own code for a request, and add its prompts to `encoded`. Returns any fault."""
    try:
        job.prepared = job.strategy.prepare_request(job.request, job.tokenizer)
        for name, given in job.strategy.companions().items():
            if isinstance(given, Companion) and given.prompt is not None:
                prompt = given.prompt(job.request, list(job.prompt_ids))
                encoded.append(prompt)
                try:
                    ids = _fitted(job, prompts.encode(job.tokenizer, prompt, job.options), [job.companions[name]])
                except TypeError as error:  # it may come from a record
                    raise ValueError(f"the {name} prompt is no prompt: {error}") from error
                if not ids:
                    raise ValueError(f"the {name} prompt is empty")
                for token in (min(ids), max(ids)):
                    checks.integer(f"each id in the {name} prompt", token, 0, job.runner.model.input_vocab - 1)
                job.companion_ids[name] = ids
                if reason := _too_long(job, f"{name} ", job.companions[name]):
                    return reason
    except ValueError as error:
        return f"{type(job.strategy).__name__}: {error}"
    return None


def _bounds(strategy: Strategy, options: Options) -> Bounds:
    name, bounds = type(strategy).__name__, strategy.bounds(options.max_new_tokens)
    if not isinstance(bounds, Bounds):
        raise TypeError(f"{name}.bounds must return Bounds, not {bounds!r}")
    if (options.output_scores or options.output_logits) and (not bounds.as_in_hf or selects(strategy)):
        raise ValueError(f"output_scores and output_logits follow HF's rows, which {name} does not keep; use logprobs")
    return bounds


def _checked_strategy(given: object) -> tuple[Strategy, int | None, dict[str, float]]:
    """The strategy without its seed and its numbers, and those."""
    if not isinstance(given, Strategy):
        raise TypeError(f"strategy must be a Strategy, such as Greedy() or BeamHF(num_beams=4), not {given!r}")
    strategy, seed = given.split_seed()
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
