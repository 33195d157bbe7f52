"""Rollouts for TRL's GRPO trainer. docs/trl.md is the manual."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from decodelab import Engine, Output, Request, Result, Sampling, Strategy
from decodelab.engine.core.input_processor import checked_type
from decodelab.engine.inputs.options import Options
from decodelab.engine.text import chat
from decodelab.hf.settings import FOR_IMAGES
from decodelab.integrations import search

Rollout = Callable[[Sequence[Any], Any], dict[str, list[Any]]]


def rollout(strategy: Strategy | None = None) -> Rollout:
    """A `rollout_func` that decodes on the trainer's own weights. By default it samples as the trainer would."""
    strategy = None if strategy is None else checked_type(strategy)
    engines = weakref.WeakKeyDictionary[Any, Engine]()

    def rollout_func(prompts: Sequence[Any], trainer: Any) -> dict[str, list[Any]]:
        if trainer not in engines:
            _check(trainer)
            engines[trainer] = Engine(trainer.model, trainer.processing_class)
        try:
            return _rollouts(engines[trainer], strategy, prompts, trainer)
        finally:
            engines[trainer].clear_cache()  # the training step needs the memory

    return rollout_func


def _check(trainer: Any) -> None:
    if trainer.use_vllm:
        raise ValueError("these rollouts take the place of vLLM's, so leave use_vllm off")
    if trainer.tools:
        raise ValueError("the trainer's tools would go on outside the engine; call them from a program instead")
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ValueError("the engine needs whole weights on one device, so it cannot run under FSDP or DeepSpeed")


def _rollouts(engine: Engine, strategy: Strategy | None, prompts: Sequence[Any], trainer: Any) -> dict[str, list[Any]]:
    own, options = search.translated(trainer.model, trainer.generation_kwargs)
    options["max_new_tokens"] = limit = options.get("max_new_tokens") or engine.model.config.max_position_embeddings
    strategy, temperature = strategy or own, trainer.temperature
    # Where the draws come from the trainer's own distribution, the engine can say their log-probabilities.
    drawn = temperature != 1 and _draws_from_it(strategy, options, temperature)
    options |= {"logprobs": 0, "logprobs_of": "processed"} if drawn else {}
    if not isinstance(prompts[0], str):
        options |= {"chat_template_kwargs": trainer.chat_template_kwargs, "continue_final_message": False}
    size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
    planned = [
        (Request(prompt, its), count)
        for prompt, copies in _groups(prompts, size)
        for its, count in search.for_copies(strategy, copies, limit)
    ]
    results = engine.generate([request for request, _ in planned], **options)
    taken = search.taken(results, [count for _, count in planned])

    if drawn:
        logprobs = [[one.logprob for one in output.details or ()] for _, output in taken]
    elif temperature == 1:
        logprobs = [output.token_logprobs for _, output in taken]
    else:
        logprobs = [
            _tempered(engine.model, result, output, temperature, images)
            for (result, output), images in zip(taken, _images_of_each(prompts, trainer), strict=True)
        ]
    return {
        "prompt_ids": [result.prompt_ids for result, _ in taken],
        "completion_ids": [output.token_ids for _, output in taken],
        "logprobs": logprobs,
        "env_mask": [[int(not given) for given in output.given] for _, output in taken],
    }


def _groups(prompts: Sequence[Any], size: int) -> Iterator[tuple[Any, int]]:
    """The trainer has repeated each prompt `size` times, and a process may have only a part of those."""
    for prompt, copies in itertools.groupby(prompts):
        count = len(list(copies))
        yield from ((prompt, min(size, count - start)) for start in range(0, count, size))


def _draws_from_it(strategy: Strategy, options: dict[str, Any], temperature: float) -> bool:
    if type(strategy) is not Sampling:
        return False
    plain = replace(strategy, n=1, seed=None, top_k=strategy.top_k or None) == Sampling(temperature=temperature)
    neutral = Options()
    return plain and all(
        value == getattr(neutral, name)
        for name, value in options.items()
        if name not in ("max_new_tokens", "eos_token_id")
    )


def _images_of_each(prompts: Sequence[Any], trainer: Any) -> Iterator[dict[str, Any]]:
    """The copies of a prompt share its images, which are processed once."""
    for prompt, copies in itertools.groupby(prompts):
        images = _images(prompt, trainer)
        yield from (images for _ in copies)


def _images(prompt: Any, trainer: Any) -> dict[str, Any]:
    """The arguments of the model's forward method for the images in `prompt`."""
    if isinstance(prompt, str) or not chat.has_media(prompt):
        return {}
    inputs = trainer.processing_class.apply_chat_template(
        [prompt], tokenize=True, return_dict=True, return_tensors="pt", **trainer.chat_template_kwargs
    ).to(trainer.model.device, trainer.model.dtype)
    return {name: inputs[name] for name in FOR_IMAGES if name in inputs and name != "mm_token_type_ids"}


@torch.no_grad()
def _tempered(model: Any, result: Result, output: Output, temperature: float, images: dict[str, Any]) -> list[float]:
    """From one more pass over the text, since a strategy keeps only the model's own log-probabilities."""
    ids = torch.tensor([result.prompt_ids + output.token_ids], device=model.device)
    training = model.training
    try:
        logits = model.eval()(ids, **images, use_cache=False).logits[0, len(result.prompt_ids) - 1 : -1]
    finally:
        model.train(training)
    chosen = ids[0, len(result.prompt_ids) :, None]
    return (logits.float() / temperature).log_softmax(-1).gather(1, chosen)[:, 0].tolist()
