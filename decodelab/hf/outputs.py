"""The engine's results in the shapes that `model.generate` gives them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from decodelab.engine.results.result import Event, Output, Result

_DEAD_SCORE = -1e9


def assemble(
    ids: Tensor, results: Sequence[Result], settings: Mapping[str, Any], each: int, filler: int, has_encoder: bool
) -> Any:
    """`each` rows for every result. Where a search found fewer, HF fills up with dead duplicates, and so does this."""
    outputs, scores = [], []
    for result in results:
        for index in range(each):
            found = index < len(result.outputs)
            output = result.outputs[index if found else 0]
            outputs.append(output)
            scores.append(output.score if found else _DEAD_SCORE)
    new = _padded([output.token_ids for output in outputs], filler, ids)
    sequences = torch.cat([ids.repeat_interleave(each, 0), new], 1)
    if not settings.get("return_dict_in_generate"):
        return sequences
    steps = {name: _steps([getattr(result, name) for result in results]) for name in ("scores", "logits")}
    ranked = generation.GenerateBeamEncoderDecoderOutput if has_encoder else generation.GenerateBeamDecoderOnlyOutput
    if "strategy" in settings:
        return ranked(sequences=sequences, sequences_scores=ids.new_tensor(scores, dtype=torch.float32), **steps)
    if (width := settings.get("num_beams", 1)) == 1:
        kind = generation.GenerateEncoderDecoderOutput if has_encoder else generation.GenerateDecoderOnlyOutput
        return kind(sequences=sequences, **steps)

    places = [_places(result) for result in results]
    beams = []
    for row, output in enumerate(outputs):
        request = row // each
        beams.append(_beam_indices(output, places[request], first_row=request * width))
    return ranked(
        sequences=sequences,
        sequences_scores=ids.new_tensor(scores, dtype=torch.float32) if settings.get("output_scores") else None,
        beam_indices=_padded(beams, -1, ids).int(),
        **steps,
    )


def feed(streamer: Any, events: Iterable[Event], requests: int, each: int, filler: int) -> list[Result]:
    """Give `streamer` a token for every row at each step, as HF does. Request ids are positions."""
    tokens: dict[int, list[int]] = defaultdict(list)
    rows = range(requests * each)
    running = set(rows)
    results = {}
    sent = 0  # steps
    for event in events:
        first = int(event.request_id) * each
        if event.index < each:  # a strategy may give more than are returned
            tokens[first + event.index] += event.token_ids
            if event.finish_reason:
                running.discard(first + event.index)
        if event.result:
            results[first] = event.result
            running -= set(range(first, first + each))
        # A step is complete when every running row has its token.
        ready = min(len(tokens[row]) for row in running) if running else max(map(len, tokens.values()), default=0)
        while sent < ready:
            step = [tokens[row][sent] if sent < len(tokens[row]) else filler for row in rows]
            streamer.put(torch.tensor(step))
            sent += 1
    return [results[first] for first in sorted(results)]


def _padded(rows: Sequence[list[int]], filler: int, like: Tensor) -> Tensor:
    longest = max(map(len, rows))
    return like.new_tensor([row + [filler] * (longest - len(row)) for row in rows])


def _steps(each: Sequence[tuple[Tensor, ...] | None]) -> tuple[Tensor, ...] | None:
    """All requests' rows at each step. A request that has ended has zeros, where HF goes on computing padding."""
    given = [steps for steps in each if steps is not None]
    joined = []
    for step in range(max(map(len, given), default=0)):
        rows = [steps[step] if step < len(steps) else torch.zeros_like(steps[0]) for steps in given]
        joined.append(torch.cat(rows))
    return tuple(joined) or None


def _places(result: Result) -> dict[tuple[int, int], tuple[int, int]]:
    """For (parent node, token), the kept node and its place among the beams of its step."""
    trace = result.trace
    assert trace is not None
    places = {}
    counts = defaultdict[int, int](int)  # of each step's beams so far
    for node in (trace.fate == "kept").nonzero()[0].tolist():
        step = trace.step.item(node)
        places[trace.parent.item(node), trace.token.item(node)] = node, counts[step]
        counts[step] += 1
    return places


def _beam_indices(output: Output, places: Mapping[tuple[int, int], tuple[int, int]], first_row: int) -> list[int]:
    """The row of each step's scores from which the output's token came."""
    node, indices = -1, [first_row]
    for token in output.token_ids[:-1]:
        node, place = places[node, token]
        indices.append(first_row + place)
    return indices
