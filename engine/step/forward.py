"""A step's forward pass: the live rows of all running jobs, whatever their strategies."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
from torch import Tensor

from decodelab.engine.base.staging import Tensors, padded, padded_size
from decodelab.engine.runner.input_embeddings import Fed
from decodelab.engine.runner.runner import AtPrompt, Batch, Runner, tiles_for
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.scheduling.roster import LIVE, LONGEST, SHORTEST, Roster
from decodelab.engine.step.buffers import GraphBuffers
from decodelab.kernels.row_table import Status
from decodelab.kernels.sizes import power_of_two

# Samples share a tile in order to read their prompt once, but then also score each other's own tokens, only to mask
# them. A tile takes as many samples as keep that waste within so many times the prompt; a GPU has work to spare.
_WASTE = {"cuda": 4, "cpu": 1}
_EXPECTED_ROWS = 1024  # at most, before they exist
_SHORT = 1024  # tokens of context, which are read too quickly to hold up the others
_RAGGED = 1.35  # the longest context over the mean one


class Part:
    """Some running jobs of one roster, as they stand before a step."""

    def __init__(self, roster: Roster, lines: np.ndarray) -> None:
        self.roster, self.lines, self.span = roster, lines, roster.span(lines)
        # The rows to score for each. With a step in flight, only the device knows how many are live.
        self.counts = np.where(roster["in_flight"][lines], roster.most_live(lines), roster["counts"][lines, LIVE])
        owners = roster["request"][lines]
        self.begins = np.append(True, owners[1:] != owners[:-1])  # whether a job is the first of its request here
        self.requests: list[OpenRequest] = [roster.jobs[line].request for line in lines[self.begins].tolist()]
        self.request_counts = np.add.reduceat(self.counts, self.begins.nonzero()[0])

    def rows(self) -> np.ndarray:
        rows = self.roster["rows"][self.lines, : self.roster.bounds.rows]
        return rows[np.arange(rows.shape[1]) < self.counts[:, None]]

    def contexts(self) -> np.ndarray:
        """For each job, the tokens that its longest row sees."""
        return self.roster["prompt"][self.lines] + self.roster["counts"][self.lines, LONGEST]

    def rows_in_a_tile(self, device_type: str) -> int:
        most = int(self.request_counts.max())
        if self.requests[0].samples == 1:
            return most
        prompt = power_of_two(int(self.roster["prompt"][self.lines].max()))
        own = self.span - 1 if device_type == "cuda" else int(self.roster["counts"][self.lines, LONGEST].max())
        return min(most, self.roster.bounds.rows * max(1, _WASTE[device_type] * prompt // power_of_two(own)))


class Scored(NamedTuple):
    logits: Tensor  # [rows, vocab]
    hidden: Tensor | None  # [rows, layers + 1, hidden]


def forward(runner: Runner, buffers: GraphBuffers, parts: Sequence[Part]) -> Scored:
    """Score the rows of `parts`, in order, and perhaps some padding."""
    model, static = runner.model, runner.model.backend.static
    requests = [request for part in parts for request in part.requests]
    counts, rows = np.concatenate([part.request_counts for part in parts]), np.concatenate([p.rows() for p in parts])
    sizes = [runner.tile_size(part.rows_in_a_tile(model.device.type)) for part in parts]
    tile_size, span = max(sizes), max(part.span for part in parts)
    each = tile_size if len(parts) == 1 else np.repeat(sizes, [len(part.requests) for part in parts])
    by_row = {"rows": rows, "request": np.repeat(np.arange(len(requests)), counts)}
    width = max(request.prompt_width for request in requests)
    by_tile = {"tiles": tiles_for(counts, each), **runner.plan([request.prompts[0] for request in requests], width)}
    if model.sees_shapes and len(parts) == 1 and requests[0].lockstep:
        by_row, by_tile["tiles"] = _as_in_hf(parts[0], len(requests[0].lockstep.ids), tile_size)
        rows = by_row["rows"]
    stores = [buffers.embeddings(part.roster) for part in parts]
    if store := next(filter(None, stores), None):  # the other rows read row 0's path, which has no embedding
        has_path = np.repeat([one is not None for one in stores], [part.counts.sum() for part in parts])
        by_row["fed"] = rows if has_path.all() else rows * has_path
    if model.capturable:
        by_row = padded(by_row, padded_size(len(rows)))
        by_tile = padded(by_tile, power_of_two(len(by_tile["tiles"])))

    count, bounds = len(by_row["rows"]), [part.roster.bounds for part in parts]
    buffers.fit_table(span=span)
    # A search starts with one row and forks at once. With room for that, its first graphs need not be dropped.
    room = max(count, min(_EXPECTED_ROWS, sum(len(part.lines) * part.roster.bounds.rows for part in parts)))
    kept = buffers.logits(room) if static else None
    hidden = buffers.hidden(room) if any(one.reads_hidden for one in bounds) else None
    guesses = any(one._guesses for one in bounds)
    at_prompt = _at_prompt(parts) if model.sees_shapes else AtPrompt.NONE
    ragged = static and len(by_tile["tiles"]) > 1 and _is_ragged(parts)

    def score(plan: Tensors) -> Tensor:
        table = model.backend.read_rows(buffers.table.narrow(len(runner.cache.tails), span), plan["rows"])
        paths = table.tokens, table.slots, table.length, table.status == Status.LIVE
        states, out = (None if buffer is None else buffer[:count] for buffer in (hidden, kept))
        fed = Fed(store.vectors, store.paths[:, :span][plan["fed"]]) if store else None
        batch = Batch(*paths, plan["request"], plan["tiles"], tile_size, states, out, guesses, at_prompt, ragged, fed)
        logits = runner.score(plan, batch)
        if "place" in plan:
            logits = logits[plan["place"]]
            if states is not None:
                states.copy_(states[plan["place"]])
        return logits if out is None or out.data_ptr() == logits.data_ptr() else out.copy_(logits)

    captured = model.capturable and at_prompt is not AtPrompt.ALL
    key = (tile_size, span, hidden is None, guesses, at_prompt, ragged) if captured else None
    with model.hooks.showing(len(rows), 1) if model.sees_shapes else nullcontext():
        logits = buffers.graphs.run(model.name, key, score, by_row | by_tile)
    return Scored(logits if kept is None else kept, hidden)


def _is_ragged(parts: Sequence[Part]) -> bool:
    contexts = np.concatenate([part.contexts() for part in parts])
    return bool(contexts.max() > max(_SHORT, _RAGGED * contexts.mean()))


def _as_in_hf(part: Part, requests: int, tile_size: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The rows and tiles of a batch of so many `requests` in lockstep, with padding for each row that only HF has.

    If there is any, "place" tells where each of the part's rows stands.
    """
    width, present = part.roster.bounds.rows, [request.index for request in part.requests]
    counts, request = np.zeros((2, requests), np.int64)
    counts[present], request[present] = part.request_counts, range(len(present))
    place = np.flatnonzero(np.arange(width) < counts[:, None])
    by_row = {"rows": np.zeros(requests * width, np.int64), "request": request.repeat(width)}
    by_row["rows"][place] = part.rows()
    if len(place) < requests * width:
        by_row |= padded({"place": place}, requests * width)
    tiles = tiles_for(np.full(requests, width), tile_size)
    tiles[:, 2] = request[tiles[:, 2]]
    return by_row, tiles


def _at_prompt(parts: Sequence[Part]) -> AtPrompt:
    if not any(part.roster["steps"][part.lines].any() for part in parts):
        whole = all(request.prompts[0].prefix.last is not None for part in parts for request in part.requests)
        return AtPrompt.ALL if whole else AtPrompt.SOME
    grown = all(part.roster["counts"][part.lines, SHORTEST].all() for part in parts)
    return AtPrompt.NONE if grown else AtPrompt.SOME
