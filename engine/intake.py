"""From the arguments of a call to jobs. A wrong argument raises; a fault in one prompt fails only that job."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from jinja2 import TemplateError

from decodelab.engine import checks
from decodelab.engine.job import Job
from decodelab.engine.model import PagedModel
from decodelab.engine.request import Options, Prompt, Request, checked_options
from decodelab.engine.strategy import Bounds, Strategy


def model_options(model: Any) -> dict[str, Any]:
    """All that the engine takes from a model's own settings."""
    generation = model.generation_config
    eos = [
        token
        for config in (model.config, generation)
        for token in checks.token_ids("the model's eos_token_id", getattr(config, "eos_token_id", None))
        if token < model.config.vocab_size  # one that the model cannot emit ends nothing
    ]
    forced = {name: getattr(generation, name, None) for name in ("forced_bos_token_id", "forced_eos_token_id")}
    return checked_options({"eos_token_id": eos, **forced})


@dataclasses.dataclass(frozen=True)
class Intake:
    model: PagedModel
    tokenizer: Any
    block_size: int

    def jobs(
        self,
        prompts: Iterable[Prompt | Request] | str | Request,
        strategy: Strategy | None,
        seed: int | None,
        options: Mapping[str, Any],
    ) -> list[Job]:
        if isinstance(prompts, str | Request):
            prompts = [prompts]
        if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a list of prompts or Requests, not {type(prompts).__name__}")
        requests = [prompt if isinstance(prompt, Request) else Request(prompt) for prompt in prompts]
        ids = [str(index) if request.id is None else request.id for index, request in enumerate(requests)]
        for id, count in Counter(ids).items():
            if count > 1:
                raise ValueError(f"{count} requests have the id {id!r}; a request without one has its position as id")
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else checks.integer("seed", seed, 0)

        jobs = []
        for index, (id, request) in enumerate(zip(ids, requests, strict=True)):
            own = Options(**{**options, **request.options})
            own.check_ids(self.model.vocab)
            chosen = _checked_strategy(strategy if request.strategy is None else request.strategy)
            bounds = chosen.bounds(own.max_new_tokens)
            if not isinstance(bounds, Bounds):
                raise TypeError(f"{type(chosen).__name__}.bounds must return Bounds, not {bounds!r}")
            digest = hashlib.blake2b(repr((seed, id)).encode(), digest_size=8).digest()
            job = Job(index, id, request, [], chosen, bounds, own, int.from_bytes(digest) >> 1, self.block_size)
            try:
                job.prompt = self._encode(request.prompt)
            except (UnicodeError, TemplateError) as error:
                job.error = f"the prompt cannot be tokenised: {error}"
            job.error = job.error or self._fault(job)
            jobs.append(job)
        return jobs

    def _encode(self, prompt: Any) -> list[int]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        listed = isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes)
        kinds = set(map(type, prompt)) if listed else set()
        if listed and all(issubclass(kind, Integral) and kind is not bool for kind in kinds):
            return list(map(int, prompt))
        chat = listed and all(isinstance(m, Mapping) and "role" in m and "content" in m for m in prompt)
        if not chat and not isinstance(prompt, str):
            raise TypeError(
                "each prompt must be a string, a list of token ids or a list of chat messages with a role and "
                f"content, not {prompt!r:.80}"
            )
        if self.tokenizer is None:
            raise ValueError("a text or chat prompt needs a tokenizer: Engine(model, tokenizer)")
        if chat:
            if not self.tokenizer.chat_template:
                raise ValueError("a chat prompt needs a chat template, and this tokenizer has none")
            prompt = self.tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, tokenize=False)
        prompt.encode()  # a lone surrogate fails here, with a clear message
        return self.tokenizer(prompt, add_special_tokens=not chat, verbose=False)["input_ids"] if prompt else []

    def _fault(self, job: Job) -> str | None:
        prompt, new, vocab = job.prompt, job.options.max_new_tokens, self.model.vocab
        if not prompt:
            return "the prompt is empty"
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < vocab:
                return f"the prompt holds the token id {token}, outside the vocabulary (0 to {vocab - 1})"
        if len(prompt) + new > self.model.context:
            return (
                f"the prompt's {len(prompt)} tokens and max_new_tokens={new} exceed "
                f"the model's context of {self.model.context}"
            )
        return None


def _checked_strategy(strategy: object) -> Strategy:
    if not isinstance(strategy, Strategy):
        raise TypeError(f"strategy must be a Strategy, such as Greedy() or BeamHF(num_beams=4), not {strategy!r}")
    if strategy.capturable:
        # Its graphs are found again by equality, and hold its settings as they were.
        settings = getattr(strategy, "__dataclass_params__", None)
        if not (settings and settings.frozen and settings.eq):
            raise TypeError(f"{type(strategy).__name__} is capturable, so it must be a frozen dataclass")
        try:
            hash(strategy)
        except TypeError as error:
            raise TypeError(f"{type(strategy).__name__} is capturable, so its fields must be hashable") from error
    return strategy
