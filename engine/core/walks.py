"""The loop's side of a `Walk`: showing each step's best tokens, and taking the one that the program has picked."""

from collections.abc import Iterator

import numpy as np

from decodelab.engine.base.staging import upload
from decodelab.engine.core.call import Sight
from decodelab.engine.records.read_back import Stepped
from decodelab.engine.scheduling.job import Job
from decodelab.engine.scheduling.roster import Roster
from decodelab.engine.step import details
from decodelab.kernels.row_table import RowTable


class Walks:
    """A walk's step appends a placeholder. Before the next pass reads that, it is replaced or the job ends."""

    def __init__(self) -> None:
        self._undecided: list[Job] = []

    def show(self, roster: Roster, stepped: Stepped) -> Iterator[Sight]:
        tops = details.tops(stepped.nodes["top_ids"][:, 0], stepped.nodes["top_logprobs"][:, 0])
        for job, top in zip(map(roster.jobs.__getitem__, stepped.lines.tolist()), tops, strict=True):
            if not job.request.error:
                self._undecided.append(job)
                yield Sight(job.request, top)

    def decide(self, table: RowTable) -> list[Job]:
        """Write the tokens that have been picked. Returns the jobs that have none, and so must end."""
        picked, left = [], []
        for job in self._undecided:
            if job.line and (walk := job.request.walk):
                token, walk.next = walk.next, None
                if token is None:
                    left.append(job)
                else:
                    walk.tokens.append(token)
                    picked.append((job.rows[0], len(walk.tokens), token))
        self._undecided = []
        if picked:
            rows, places, tokens = upload({"picked": np.array(picked)}, table.tokens.device)["picked"].unbind(1)
            table.tokens[rows, places] = tokens
        return left
