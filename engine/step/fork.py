"""From a strategy's branches to the next rows, their state, and the record that the host gets."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.engine.inputs.options import Options
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows, context_of
from decodelab.engine.scheduling.embedding_store import EmbeddingStore
from decodelab.engine.step import details
from decodelab.kernels.fork import Choices, Fault, Rules, Scores, Target
from decodelab.kernels.row_table import Lineage, take
from decodelab.kernels.slots import Space


class StepOutput(NamedTuple):
    """What the host learns of a step. Each tensor has a leading [jobs] axis."""

    counts: Tensor  # as in `Forked`
    faults: Tensor
    # Each [jobs, branches, ...]: the "links" and "values" of `Forked`, any fields of details.py, and with
    # companions their work as "ahead".
    nodes: Mapping[str, Tensor]
    # Tokens of the step before that hung on another branch have a log-probability only now. Each [jobs, width, ...]:
    # the "node", or -1 for none, its "raw_logprob", and any fields of details.py.
    late: Mapping[str, Tensor]
    extras: Mapping[str, Tensor]  # each [jobs, branches, ...]
    notes: Mapping[str, Tensor]  # each [jobs, branches]
    rows: Mapping[str, Tensor]  # each [jobs, rows, vocab]; these stay on the device
    embedded: Tensor | None  # whether a row got an embedding in place of its token's; None if none could


def fork(
    rows: Rows,
    branches: Branches,
    spaces: Sequence[Space],
    target: Target,
    store: EmbeddingStore | None,
    options: Options,
) -> tuple[dict[str, Tensor], StepOutput]:
    """Write the next rows to their `target`, and return their row state. `spaces` has every pool of the table."""
    branches, context = _at_least(branches, rows.width), context_of(rows)
    bounds, table, logits = context.bounds, context.table, context.logits
    offers: list[Tensor | None] = [None] * len(spaces)
    for companion in context.ahead.companions.values():
        offers[companion.pools] = companion.offers(branches.parent, branches.token).unbind(2)
    forked = context.pipeline.backend.fork(
        Choices(branches.parent, branches.token, branches.score, branches.finished, branches.parked),
        table,
        Scores(logits.packed, logits.index, logits.normaliser),
        target,
        list(zip(spaces, offers, strict=True)),
        Rules(rows.max_new_tokens, bounds.shrinks, bounds._guesses, bounds.chain),
    )
    for fault, flags in (Fault.NODES, context.ahead.overflow), (Fault.MISSED_TOKENS, context.ahead.missed_tokens):
        if flags:
            forked.faults[:, list(Fault).index(fault)].logical_or_(torch.stack(flags).any(0))
    for requests, met in context.unsound:
        forked.faults[requests, list(Fault).index(Fault.SCORE)].logical_or_(met)

    nodes = {"links": forked.links, "values": forked.values}
    nodes |= details.of_tokens(options, rows, branches.parent, branches.token)
    if context.ahead.companions:
        nodes["ahead"] = context.ahead.work(branches.parent.shape[1])
    late = {}
    if bounds.chain > 1:
        last = table.tokens.gather(2, table.length[..., None])[..., 0]
        late = {"node": table.node.where(table.source >= 0, -1), "raw_logprob": rows.logprob(table.source, last)}
        late |= details.of_tokens(options, rows, table.source, last)
    shown = details.of_rows(options, rows)
    embedded = store.follow(target.rows, table, branches, forked, bounds.chain) if store else None
    record = StepOutput(forked.counts, forked.faults, nodes, late, branches.extras, branches.notes, shown, embedded)

    kept = {name: values for name, values in rows.row_state.items() if name not in branches.row_state}
    state = Lineage(branches.parent, rows.width, bounds.chain).inherit_all(kept) if kept else {}
    state |= branches.row_state
    return {name: take(values, forked.order) for name, values in state.items()}, record


def _at_least(branches: Branches, count: int) -> Branches:
    """Pad with dropped branches, so that there is one for every row."""
    missing = count - branches.parent.shape[1]
    if missing <= 0:
        return branches

    def padded(values: Tensor, fill: float = 0) -> Tensor:
        return pad(values, (0, 0) * (values.ndim - 2) + (0, missing), value=fill)

    return Branches(
        padded(branches.parent),
        padded(branches.token),
        padded(branches.score, -math.inf),
        padded(branches.finished),
        parked=None if branches.parked is None else padded(branches.parked),
        embedding=None if branches.embedding is None else padded(branches.embedding),
        embedded=None if branches.embedded is None else padded(branches.embedded),
        row_state={name: padded(values) for name, values in branches.row_state.items()},
        extras={name: padded(values) for name, values in branches.extras.items()},
        notes={name: padded(values) for name, values in branches.notes.items()},
    )
