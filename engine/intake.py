"""From the arguments of a call to jobs. A wrong argument raises; a fault in one prompt fails only that job."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import StopStringCriteria

from decodelab.engine import callbacks, checks, prompts
from decodelab.engine.job import Job
from decodelab.engine.model import PagedModel
from decodelab.engine.options import Options, checked_options
from decodelab.engine.request import Prompt, Request
from decodelab.engine.resolve import Resolver
from decodelab.engine.strategy import Bounds, Strategy, identity


class Intake:
    def __init__(self, tokenizer: Any, block_size: int) -> None:
        self._tokenizer, self._block_size = tokenizer, block_size
        # HF's own matcher, so that a search stops where HF's does. Making one reads the whole vocabulary.
        self._stop_strings = functools.lru_cache(16)(lambda strings: StopStringCriteria(tokenizer, list(strings)))

    def jobs(
        self,
        model: Any,
        paged: PagedModel,
        given: Iterable[Prompt | Request] | str | Request,
        strategy: Strategy | None,
        seed: int | None,
        options: Mapping[str, object],
    ) -> list[Job]:
        options, resolve = checked_options(options), Resolver(model, self._tokenizer)
        shared = functools.cache(lambda: resolve(options))
        requests = [
            p if isinstance(p, Request) else Request(p) for p in prompts.listed("prompts", given, (str, Request))
        ]
        ids = [str(index) if request.id is None else request.id for index, request in enumerate(requests)]
        for id, count in Counter(ids).items():
            if count > 1:
                raise ValueError(f"{count} requests have the id {id!r}; a request without one has its position as id")
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else checks.integer("seed", seed, 0)

        jobs = []
        for index, (id, request) in enumerate(zip(ids, requests, strict=True)):
            own = resolve({**options, **request.options}) if request.options else shared()
            chosen, pinned = _checked_strategy(strategy if request.strategy is None else request.strategy)
            digest = hashlib.blake2b(repr((seed, id)).encode(), digest_size=8).digest()
            own_seed = int.from_bytes(digest) >> 2 if pinned is None else pinned
            job = Job(index, id, request, [], chosen, _bounds(chosen, own), own, own_seed, self._block_size)
            job.criteria = (
                *own.stopping_criteria,
                *([self._stop_strings(own.stop_strings)] if own.stop_strings else ()),
            )
            try:
                job.prompt = prompts.encode(self._tokenizer, request.prompt)
            except (UnicodeError, TemplateError) as error:
                job.error = f"the prompt cannot be tokenised: {error}"
            job.error = job.error or _fault(job, paged)
            jobs.append(job)
        callbacks.check(jobs)
        return jobs


def _fault(job: Job, model: PagedModel) -> str | None:
    prompt, new = job.prompt, job.options.max_new_tokens
    if not prompt:
        return "the prompt is empty"
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < model.vocab:
            return f"the prompt holds the token id {token}, outside the vocabulary (0 to {model.vocab - 1})"
    if len(prompt) + new > model.context:
        return (
            f"the prompt's {len(prompt)} tokens and max_new_tokens={new} exceed the model's context of {model.context}"
        )
    return None


def _bounds(strategy: Strategy, options: Options) -> Bounds:
    name, bounds = type(strategy).__name__, strategy.bounds(options.max_new_tokens)
    if not isinstance(bounds, Bounds):
        raise TypeError(f"{name}.bounds must return Bounds, not {bounds!r}")
    if (options.output_scores or options.output_logits) and not bounds.as_in_hf:
        raise ValueError(f"output_scores and output_logits follow HF's rows, which {name} does not keep; use logprobs")
    if options.logprobs is not None and bounds.chain > 1:
        raise ValueError(f"logprobs is not supported under {name}, which adds tokens before their parents are scored")
    return bounds


def _checked_strategy(given: object) -> tuple[Strategy, int | None]:
    if not isinstance(given, Strategy):
        raise TypeError(f"strategy must be a Strategy, such as Greedy() or BeamHF(num_beams=4), not {given!r}")
    strategy, seed = given.split_seed()
    if strategy.capturable:
        # Its graphs are found again by equality, and hold its settings as they were.
        settings = getattr(strategy, "__dataclass_params__", None)
        if not (settings and settings.frozen and settings.eq):
            raise TypeError(f"{type(strategy).__name__} is capturable, so it must be a frozen dataclass")
        if identity(strategy) is None:
            raise TypeError(f"{type(strategy).__name__} is capturable, so its fields must be hashable")
    return strategy, seed if seed is None else checks.seed(seed)
