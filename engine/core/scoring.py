"""`Engine.score`: given continuations as branches of their prompt's tree, so that the prompt is computed once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import torch

from decodelab.engine.base import checks
from decodelab.engine.base.constants import KEEP
from decodelab.engine.base.errors import BadPrompt
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.options import ENCODING_OPTIONS, Options, checked_options
from decodelab.engine.inputs.prompts import as_ids, check_text, check_used, encode, listed, open_end
from decodelab.engine.inputs.request import Prompt, Request
from decodelab.engine.models.model import Model
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.compute import Compute, charge, metered
from decodelab.engine.results.deferred import replaced
from decodelab.engine.results.result import Output, Result
from decodelab.engine.step.accounting import price_of
from decodelab.engine.text.detokenizer import Detokenizer
from decodelab.engine.text.spelling import continuation

_OPTIONS = (*ENCODING_OPTIONS, "truncate_prompt", "skip_special_tokens", "logprobs")


@dataclass(frozen=True)
class Follow(Strategy):
    """Gives the engine `count` continuations in its first step, and finishes those that are left in its second."""

    count: int

    _outruns_context = True

    def prepare_request(self, request: Request, tokenizer: Any) -> Sequence[list[int]]:
        return request.record["continuations"]

    def bounds(self, max_new_tokens: int) -> Bounds:
        return Bounds(rows=self.count, outputs=self.count)

    def step(self, rows: Rows) -> Branches:
        if rows.branch[0] >= 0:
            parent = torch.arange(rows.width)
            return Branches(parent, torch.full_like(parent, KEEP), rows.score, torch.ones(rows.width, dtype=torch.bool))
        given = rows.memory
        first = torch.tensor([tokens[0] if tokens else KEEP for tokens in given])
        finished, order = torch.tensor([len(tokens) <= 1 for tokens in given]), torch.arange(self.count)
        return Branches(order * 0, first, -order.float(), finished, then=[tokens[1:] for tokens in given])


def score(
    model: Model,
    tokenizer: Any,
    prompts: Iterable[Prompt] | str,
    continuations: Iterable[Any] | str,
    options: Mapping[str, object],
    generate: Callable[..., list[Result]],
) -> list[Result]:
    """Each output's score is its log-probability."""
    options = checked_options(options, _OPTIONS)
    prompts, continuations = listed("prompts", prompts), listed("continuations", continuations)
    if len(prompts) != len(continuations):
        raise ValueError(
            f"continuations needs an entry for each of the {len(prompts)} prompts, and has {len(continuations)}"
        )
    check_used(options, prompts)
    ids: list[list[int]] = []
    following: list[list[list[int]]] = []
    faults: dict[int, str] = {}
    detokenizer, encoding = Detokenizer(tokenizer, skip_special_tokens=True), Options(**options)
    for place, (prompt, own) in enumerate(zip(prompts, continuations, strict=True)):
        try:
            start, end = encode(tokenizer, prompt, encoding), open_end(prompt, encoding)
            tokens = [_continuation(model, detokenizer, end, start, one) for one in _several(own)]
            _check_fit(model, start, tokens, encoding)
        except BadPrompt as error:
            start, tokens, faults[place] = [], [[]], str(error)  # a request without a prompt fails
        ids.append(start)
        following.append(tokens)
    remaining = {name: value for name, value in options.items() if name not in ENCODING_OPTIONS}
    with metered():  # its requests are not the caller's, which are priced one by one
        results = _scored(model, ids, following, partial(generate, ignore_eos=True, **remaining))
    charge(*(result.stats.compute for result in results))
    return [replace(result, error=faults.get(place, result.error)) for place, result in enumerate(results)]


def _fits(model: Model, prompt: list[int], continuations: Sequence[list[int]]) -> bool:
    return (1 if model.has_encoder else len(prompt)) + max(map(len, continuations)) <= model.context.tokens + 1


def _check_fit(model: Model, prompt: list[int], continuations: list[list[int]], options: Options) -> None:
    """Generating would stop at the context, and so score only part of a continuation."""
    if not _fits(model, prompt, continuations) and (model.has_encoder or not options.truncate_prompt):
        (most, note), longest = model.context, max(map(len, continuations))
        start = "the start token" if model.has_encoder else f"the prompt's {len(prompt)} tokens"
        raise BadPrompt(f"{start} and a continuation of {longest} exceed the model's context of {most}{note}")


def _several(continuations: Any) -> list[Any]:
    """One prompt's continuations as a list. A string or a list of ids is one."""
    continuations = continuations.tolist() if hasattr(continuations, "tolist") else continuations
    if not isinstance(continuations, Sequence):
        raise TypeError(f"a continuation must be a string or a list of token ids, not {continuations!r:.60}")
    one = isinstance(continuations, str) or all(issubclass(kind, Integral) for kind in set(map(type, continuations)))
    return [continuations] if one else list(continuations)


def _continuation(model: Model, detokenizer: Detokenizer, end: str, start: list[int], given: Any) -> list[int]:
    """The tokens of `given` after `start`, which are those of a prompt whose text ends with `end`."""
    if (ids := as_ids(given)) is None:
        if not isinstance(given, str):
            raise TypeError(f"a continuation must be a string or a list of token ids, not {given!r:.80}")
        check_text(detokenizer.tokenizer, given, "a continuation")
        if not given or not start or not 0 <= min(start) <= max(start) < model.input_vocab:  # such a prompt fails
            return []
        if model.has_encoder:
            ids = detokenizer.tokenizer(text_target=given, add_special_tokens=False, verbose=False)["input_ids"]
        else:
            ids = continuation(detokenizer, start, _dropped_space(detokenizer, end, start) + given)
    for token in (min(ids, default=0), max(ids, default=0)):
        checks.integer("each id in continuations", token, 0, model.vocab - 1)
    return ids


def _dropped_space(detokenizer: Detokenizer, end: str, start: list[int]) -> str:
    """The white space at the `end` of a prompt, if its tokenizer or chat template has left it out of `start`."""
    space = end[len(end.rstrip()) :]
    return "" if not space or detokenizer.ending(start, 1)[-1:].isspace() else space


def _price(model: Model, result: Result, outputs: Sequence[Output]) -> Compute:
    """Of its prompt and these continuations alone, whatever equal prompts the call had."""
    if not outputs:
        return Compute()
    rows, prompt = [range(1, max(1, len(one.token_ids))) for one in outputs], len(result.prompt_ids)
    return price_of(model.size, prompt, 1, rows) if model.has_encoder else price_of(model.size, 0, prompt, rows)


def _scored(
    model: Model,
    prompts: Sequence[list[int]],
    continuations: Sequence[Sequence[list[int]]],
    generate: Callable[[list[Request]], list[Result]],
) -> list[Result]:
    """Equal prompts go as one request. One that does not fit goes alone, or it would fail or cut its equals too."""
    places: dict[tuple[int | None, tuple[int, ...]], list[int]] = defaultdict(list)
    for place, prompt in enumerate(prompts):
        fits = _fits(model, prompt, continuations[place])
        places[None if fits else place, tuple(prompt)].append(place)
    requests = []
    for (_, ids), sharing in places.items():
        own = [tokens for place in sharing for tokens in continuations[place]]
        record, limit = {"continuations": own}, max(1, *map(len, own))
        requests.append(Request(ids, Follow(len(own)), id=str(sharing[0]), record=record, max_new_tokens=limit))

    results: dict[int, Result] = {}
    for sharing, result in zip(places.values(), generate(requests), strict=True):
        found = iter(result.outputs)
        for place in sharing:
            outputs = [
                replaced(output, id=f"{index}_{place}", index=index, score=output.logprob, finish_reason="length")
                for index, output in zip(range(len(continuations[place])), found, strict=False)
            ]
            longest = max((len(output.token_ids) for output in outputs), default=0)
            stats = replace(result.stats, n=len(outputs), longest=longest, compute=_price(model, result, outputs))
            results[place] = replace(result, id=str(place), outputs=outputs, stats=stats)
    return [results[place] for place in range(len(prompts))]
