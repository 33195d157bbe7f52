"""`check_strategy`: whether a strategy keeps the promises that every strategy makes."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from decodelab.engine.engine import Prompts
from decodelab.engine.inputs.options import checked_options
from decodelab.engine.inputs.prompts import listed
from decodelab.engine.inputs.request import Request
from decodelab.engine.models import support
from decodelab.engine.models.loading import load_model, load_tokenizer, resolve_device
from decodelab.engine.protocol.strategy import Companion, Strategy
from decodelab.testing.checks import Checks, Skipped
from decodelab.testing.harness import Failed
from decodelab.testing.random_model import random_model

_PROMPTS = "12 34 56", "3", "12 34 0\n615 2"  # of unequal lengths, and two share a block
_IDS = [1, 2, 3, 1, 3, 2, 1], [3], [1, 2, 3, 1, 2, 2, 3, 3, 1]  # the same, for a model without a tokenizer
_LIMITS = 8, 9, 7


@dataclass(frozen=True, kw_only=True, repr=False)
class StrategyReport:
    """What `check_strategy` found. It prints as a line for each check, and is true if the strategy has passed."""

    failures: Mapping[str, str]
    """What went wrong, by the name of each failed check."""
    _text: str

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._text


def check_strategy(
    strategy: Strategy,
    prompts: Prompts | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    **options: object,
) -> StrategyReport:
    """Run `strategy` in the ways that must not change its results, and against bans and limits (docs/checking.md).

    By default it runs on a small random model, on the CPU. `model` is a float32 model, or a name to load on `device`.
    `prompts` and `options` are as in `Engine.generate`; pass `Request`s to give a strategy their records.
    """
    if not isinstance(strategy, Strategy):
        raise TypeError(f"strategy must be an instance of a Strategy, such as BeamHF(num_beams=4), not {strategy!r}")
    if prompts is None:
        prompts = _IDS if isinstance(model, torch.nn.Module) and tokenizer is None else _PROMPTS
    requests = _requests(prompts, checked_options(options))
    model, tokenizer = _model(strategy, requests[0], model, tokenizer, device)
    all_checks = Checks(strategy, requests, model, tokenizer)
    checks = {
        "runs": all_checks.runs,
        "repeats": all_checks.repeats,
        "batching": all_checks.batching,
        "cache": all_checks.cache,
        "preemption": all_checks.preemption,
        "bans": all_checks.bans,
        "limits": all_checks.limits,
        "memory": all_checks.memory,
    }
    failures: dict[str, str] = {}
    lines = []
    skipped = 0
    for name, check in checks.items():
        try:
            if "runs" in failures:
                raise Skipped("it must run first")
            if "repeats" in failures and name in ("batching", "cache", "preemption"):
                raise Skipped("it must repeat itself first")
            verdict, text = "ok", check()
        except Skipped as reason:
            skipped += 1
            verdict, text = "skipped", str(reason)
        except Failed as fault:
            failures[name] = f"{all_checks.name} {fault}"
            verdict, text = "FAILED", failures[name]
        lines.append(f"  {verdict:<7}  {name:<10}  {text}")
    outcome = f"failed {len(failures)}" if failures else f"passed {len(checks) - skipped}"
    heading = f"{all_checks.name} {outcome} of {len(checks)} checks:"
    return StrategyReport(failures=failures, _text="\n".join([heading, *lines]))


def _requests(prompts: Prompts, options: Mapping[str, Any]) -> list[Request]:
    """Each with all its options, and with an id, so that it has the same seed in any call."""
    requests = []
    for index, given in enumerate(listed("prompts", prompts, (str, Request))):
        request = copy.copy(given) if isinstance(given, Request) else Request(given)
        if request.strategy is not None:
            raise ValueError("a request in prompts has a strategy of its own, so it would check nothing; leave it out")
        own = {**options, **request.options}
        if own.get("keep_cache"):
            raise ValueError("keep_cache would hold the blocks that the check expects to be freed; leave it out")
        if request.id is None:
            request.id = str(index)
        limit = _LIMITS[index % len(_LIMITS)] + own.get("min_new_tokens", 0)
        request.options = {"max_new_tokens": limit, **own}
        requests.append(request)
    if not requests:
        raise ValueError("prompts is empty")
    return requests


def _model(
    strategy: Strategy, request: Request, model: Any, tokenizer: Any, device: str | torch.device | None
) -> tuple[Any, Any]:
    """The model and tokenizer to check on: those given, or a random model that suits the strategy."""
    try:
        others = [one.model if isinstance(one, Companion) else one for one in strategy.companions().values()]
        deep = getattr(strategy.bounds(request.options["max_new_tokens"]), "reads_hidden", False)
    except Exception:  # the first check meets it again, and reports it
        others, deep = [], False
    second = next((one for one in others if isinstance(one, str | os.PathLike | torch.nn.Module)), None)
    place = resolve_device(getattr(second, "device", "cpu") if device is None else device)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer, None)
    if model is None:
        model, tokenizer = random_model(second, tokenizer, layers=4 if deep else 2)
        return model.to(place), tokenizer
    if isinstance(model, str | os.PathLike):
        tokenizer = load_tokenizer(model, None) if tokenizer is None else tokenizer
        return load_model(model, "float32", place, None), tokenizer
    if device is not None:
        raise ValueError("device is for a model that the check makes or loads; move your own with model.to(device)")
    if (dtype := support.unwrapped(model).dtype) != torch.float32:
        raise ValueError(f"model must be in float32: in {dtype}, rounding cannot be told from a fault")
    return model, tokenizer
