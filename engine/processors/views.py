"""How the caller's Python sees a step's rows: a request at a time, or as the whole batch that HF would hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodelab.engine.base.staging import upload
from decodelab.engine.inputs.batch_row import Batch
from decodelab.engine.inputs.request_spec import RequestSpec
from decodelab.engine.processors.host_rows import HostRows
from decodelab.engine.state.hf_order import hf_order
from decodelab.kernels.row_table import Status, take

_LIVE, _PARKED = int(Status.LIVE), int(Status.PARKED)  # numpy is slow to compare with an enum


@dataclass(frozen=True)
class Jobs:
    """Some jobs of one group in one step. A request's jobs stand together. On the device, padding may follow them."""

    requests: Sequence[RequestSpec]
    prompts: np.ndarray  # [requests, 2]: the start and size of each one's shown prompt in the token buffer
    owner: np.ndarray  # [jobs]: an index into `requests`
    lines: np.ndarray  # [jobs]: in their roster
    rows: HostRows

    def hf_order(self) -> tuple[np.ndarray, np.ndarray]:
        """[jobs, Bounds.rows]: the row at each of HF's places, and whether that place is the row's own."""
        bounds, (status, branch) = self.requests[0].bounds, map(torch.from_numpy, (self.rows.status, self.rows.branch))
        order, real = (part.numpy() for part in hf_order(status, branch, bounds.rows, bounds.lanes))
        real[:, 1:] &= self.rows.branch[:, :1] >= 0  # at the start, all lanes have the prompt's row
        return order, real


class Shown(NamedTuple):
    """The entries that callbacks get, in the order of their calls."""

    job: np.ndarray  # [entries]; -1 for an entry of HF's batch whose job has ended
    place: np.ndarray  # [entries]: its row or candidate in that job
    real: np.ndarray  # [entries]: whether what a callback says of it counts; the others only stand in
    sizes: list[int]  # the entries of each call
    requests: list[RequestSpec]  # whose callbacks each call uses
    ids: Callable[[], list[Tensor]]  # each call's `input_ids`, which are made when first needed

    def flat(self, width: int) -> np.ndarray:
        """[entries]: into a flattened [jobs, width], or -1."""
        return np.where(self.job < 0, -1, self.job * width + self.place)


class ByRequest:
    """A call for each request and length. Where HF would hold a dead row, a copy of the first one stands in."""

    def __init__(self, token_buffer: Tensor) -> None:
        self._token_buffer = token_buffer

    def rows(self, jobs: Jobs, tokens: Tensor, wanted: Sequence[bool]) -> Shown | None:
        """The live rows of the requests that are `wanted`. `tokens` is as in the jobs' `RowTable`."""
        shown = (jobs.rows.status == _LIVE) & np.array(wanted)[jobs.owner, None]
        if not shown.any():
            return None
        if jobs.requests[0].as_in_hf:
            order, real = (part[shown.any(1)].ravel() for part in jobs.hf_order())
            job = np.flatnonzero(shown.any(1)).repeat(jobs.requests[0].bounds.rows)
        else:
            job, order = shown.nonzero()
            real = np.ones(len(job), bool)
        return self._shown(jobs, tokens, job, order, real, order, np.full(len(job), -1))

    def candidates(
        self, jobs: Jobs, tokens: Tensor, asked: np.ndarray, parent: np.ndarray, token: np.ndarray
    ) -> Shown | None:
        """Those that are `asked`; all three are [jobs, n]. A stop rule ends no row that has no token yet."""
        if not asked.any():
            return None
        job, place = asked.nonzero()
        row, token = parent[asked].clip(0, jobs.rows.status.shape[1] - 1), token[asked]
        # An unused candidate takes the first row's place, so that under HF's strategies all go in one call.
        row = row * (jobs.rows.status[job, row] <= _PARKED)
        return self._shown(jobs, tokens, job, place, (jobs.rows.length[job, row] > 0) | (token >= 0), row, token)

    def _shown(
        self,
        jobs: Jobs,
        tokens: Tensor,
        job: np.ndarray,
        place: np.ndarray,
        real: np.ndarray,
        row: np.ndarray,
        token: np.ndarray,
    ) -> Shown:
        """Each entry is the path of a `row`, and a further `token` unless that is negative."""
        owner, length = jobs.owner[job], jobs.rows.length[job, row] + (token >= 0)
        order = np.lexsort((length, owner))
        job, place, real, row, token, owner, length = (a[order] for a in (job, place, real, row, token, owner, length))
        firsts = np.flatnonzero(np.append(True, (owner[1:] != owner[:-1]) | (length[1:] != length[:-1])))
        sizes = np.diff(firsts, append=len(job))

        @cache
        def ids() -> list[Tensor]:
            flat = self._joined(jobs, tokens, job, row, token)
            parts = flat.split_with_sizes((sizes * (jobs.prompts[owner[firsts], 1] + length[firsts])).tolist())
            return [part.view(size, -1) for part, size in zip(parts, sizes.tolist(), strict=True)]

        return Shown(job, place, real, sizes.tolist(), [jobs.requests[i] for i in owner[firsts].tolist()], ids)

    def _joined(self, jobs: Jobs, tokens: Tensor, job: np.ndarray, row: np.ndarray, token: np.ndarray) -> Tensor:
        """The entries' prompts, paths and tokens end to end, gathered on the device in one go."""
        buffer, (start, size) = self._token_buffer, jobs.prompts[jobs.owner[job]].T
        first, stop = int(start.min()), int((start + size).max())
        paths = stop - first + (job * tokens.shape[1] + row) * tokens.shape[2] + 1
        extras = stop - first + tokens.numel() + np.arange(len(job))
        starts = np.stack([start - first, paths, extras], 1).ravel()
        sizes = np.stack([size, jobs.rows.length[job, row], token >= 0], 1).ravel()
        total = int(sizes.sum())
        plan = upload({"shift": starts - (sizes.cumsum() - sizes), "sizes": sizes, "token": token}, tokens.device)
        index = plan["shift"].repeat_interleave(plan["sizes"], output_size=total)
        source = torch.cat([buffer[first:stop].long(), tokens.flatten(), plan["token"]])
        return source[index.add_(torch.arange(total, device=tokens.device))]


class WholeBatch:
    """One call for all of HF's rows. Those of a request that has ended are its last path, and then the filler."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.scores: tuple[Tensor, ...] = ()  # of all steps so far, if they are asked for
        self._prompt_size, self._filler = batch.shown.shape[1], max(0, batch.filler)
        self._last = upload({"ids": batch.shown}, device)["ids"]  # [requests, length]

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> "WholeBatch":
        if cls not in batch.memory:
            batch.memory[cls] = cls(batch, device)
        return batch.memory[cls]

    def rows(self, jobs: Jobs, tokens: Tensor) -> Shown:
        order, real = jobs.hf_order()

        @cache
        def ids() -> list[Tensor]:
            plan = upload({"request": _numbers(jobs), "row": order}, self._last.device)
            generated = take(_generated(jobs, tokens), plan["row"])
            return [self._filled(self._last, plan["request"], generated).flatten(0, 1)]

        return self._shown(jobs, order, real, ids)

    def candidates(self, jobs: Jobs, tokens: Tensor, parent: Tensor, token: Tensor) -> Shown:
        """All of `parent` and `token` [jobs, n]. This ends the batch's step, and needs nothing from the device."""
        before = take(_generated(jobs, tokens), parent.clamp(0, jobs.rows.status.shape[1] - 1))
        request = upload({"request": _numbers(jobs)}, token.device)["request"]
        padded = torch.nn.functional.pad(self._last, (0, 1), value=self._filler)
        ids = self._filled(padded, request, torch.cat([before, token.clamp(min=0)[..., None]], 2))
        self._last = ids[:, 0].clone()
        place = np.broadcast_to(np.arange(token.shape[1]), token.shape)
        return self._shown(jobs, place, np.ones(token.shape, bool), lambda: [ids.flatten(0, 1)])

    def _filled(self, stand_ins: Tensor, request: Tensor, generated: Tensor) -> Tensor:
        """[requests, n, length]: `stand_ins` [requests, length], with `generated` [jobs, n, tokens] at `request`."""
        ids = stand_ins[:, None].repeat(1, generated.shape[1], 1)
        ids[:, :, self._prompt_size :].index_copy_(0, request, generated)
        return ids

    def _shown(self, jobs: Jobs, place: np.ndarray, real: np.ndarray, ids: Callable[[], list[Tensor]]) -> Shown:
        job = np.full(len(self._last), -1)
        job[_numbers(jobs)] = np.arange(len(place))
        real = real[job] & (job >= 0)[:, None]
        return Shown(job.repeat(real.shape[1]), place[job].ravel(), real.ravel(), [real.size], [jobs.requests[0]], ids)


def _numbers(jobs: Jobs) -> np.ndarray:
    """In lockstep, each request is one job."""
    return np.array([request.index for request in jobs.requests])


def _generated(jobs: Jobs, tokens: Tensor) -> Tensor:
    """[jobs, width, tokens]: in lockstep, all rows have one length."""
    return tokens[: len(jobs.lines), :, 1 : 1 + jobs.rows.length.item(0, 0)]
