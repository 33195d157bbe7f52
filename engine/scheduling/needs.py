"""How many blocks a job would take of each pool. The scheduler decides by these figures; nothing is taken here."""

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from decodelab.engine.kv.allocator import blocks_for
from decodelab.engine.kv.block_hash import Prefix
from decodelab.engine.kv.pool import KeyPool, Pool, StatePool
from decodelab.engine.models.support import UNLIMITED
from decodelab.engine.runner.runner import Runner
from decodelab.engine.scheduling.forecast import Demand
from decodelab.engine.scheduling.job import Job, OpenRequest
from decodelab.engine.scheduling.roster import IN_USE, LONGEST, Roster


class Needs:
    def __init__(self, rosters: Mapping[OpenRequest, Roster], reuse: bool) -> None:
        self._rosters, self._reuse = rosters, reuse
        self._prefixes: dict[OpenRequest, list[Prefix]] = {}  # of the requests that are about to be admitted

    def forget(self, request: OpenRequest) -> None:
        """It has been admitted, or has ended."""
        self._prefixes.pop(request, None)

    def prefixes(self, request: OpenRequest) -> list[Prefix]:
        """One for each of its runners. A model may have been given a hook while the request has waited."""
        known = zip(request.runners, self._prefixes.get(request, ()), strict=False)
        if request not in self._prefixes or any(one.model.sees_shapes and own.last is None for one, own in known):
            prefixes = []
            for runner in request.runners:
                # A companion may lack the padding.
                source, prompt = (np.minimum(ids, runner.model.input_vocab - 1) for ids in request.input_of(runner))
                prefixes.append(self._prefix(request, runner, source, prompt))
            self._prefixes[request] = prefixes
        return self._prefixes[request]

    def _prefix(self, request: OpenRequest, runner: Runner, source: np.ndarray, prompt: np.ndarray) -> Prefix:
        size, model, features = runner.cache.block_size, runner.model, request.features_of(runner)
        if request.salt and not (self._reuse and model.hashable) and (request.earlier or not model.sees_shapes):
            return Prefix(source, prompt[:-1], size, request.salt, features=features)
        generated = request.options.max_new_tokens if runner is request.runner else 0
        may_be_found = request.is_span or len(source) > 0 or len(prompt) + generated > size
        return runner.prefix(source, prompt, may_be_found and (self._reuse or request.options.keep_cache), features)

    def prompt_blocks(self, request: OpenRequest, counted: defaultdict[Pool, set[bytes]]) -> Counter[Pool]:
        """What its prompts would take of each pool. Blocks that are held, or among those `counted`, cost nothing."""
        wanted = Counter[Pool]()
        for runner, prefix in zip(request.runners, self.prefixes(request), strict=True):
            for pool in runner.cache.pools:
                tokens, hashes = (
                    (prefix.source, prefix.source_hashes) if pool.is_source else (prefix.tokens, prefix.hashes)
                )
                wanted[pool] = pool.prompt_blocks(len(tokens))
                if self._reuse and isinstance(pool, KeyPool) and not pool.window:
                    new = set(hashes) - counted[pool]
                    cached = filter(None, map(pool.blocks.by_hash.get, new))
                    wanted[pool] -= len(hashes) - len(new) + pool.blocks.count_held(cached)
                    counted[pool] |= new
        return wanted

    def of_wave(self, wave: Sequence[Job]) -> Counter[Pool]:
        """What admitting all of `wave` would take, up to the end of their first step."""
        wanted, counted = Counter[Pool](), defaultdict[Pool, set[bytes]](set)
        for request, jobs in itertools.groupby(wave, operator.attrgetter("request")):
            if not request.prompts:
                wanted.update(self.prompt_blocks(request, counted))
            roster = self._rosters[request]
            starting = [pool.starting_blocks(roster.bounds.rows) for pool in roster.pools]
            tails = [self.tail_blocks(job) if job.line else starting for job in jobs]
            wanted.update(dict(zip(roster.pools, map(sum, zip(*tails, strict=True)), strict=True)))
        return wanted

    def tail_blocks(self, job: Job, least: bool = False) -> list[int]:
        """What it needs in each pool to start, or to be computed again. The latter is quicker with more."""
        roster = self._rosters[job.request]
        if not roster.has_stepped(job):
            return [1] * len(roster.pools)
        counts, wanted = roster["counts"][job.line], []
        for pool, slots, window in zip(roster.pools, counts[IN_USE].tolist(), roster.windows, strict=True):
            if not least:
                slots = pool.slots_to_recompute(slots, roster.width, counts.item(LONGEST), window)
            wanted.append(blocks_for(max(1, slots), pool.block_size))
        return wanted

    def demand(self, job: Job, pool: Pool, prompt_blocks: int) -> Demand:
        """How it stands in `pool`, for the forecast."""
        roster, limit, size = self._rosters[job.request], job.request.options.max_new_tokens, pool.block_size
        if pool.is_source:
            return Demand(0, limit, 0, 0, 0, prompt_blocks * size)
        index, age, in_use = roster.pools.index(pool), 0, max(1, roster.bounds.rows // roster.bounds.chain)
        if roster.has_stepped(job):
            age, in_use = roster["counts"].item(job.line, LONGEST), roster["counts"][job.line, IN_USE].item(index)
        owned = roster["owned"].item(job.line, index) if job.tails else 0
        if isinstance(pool, StatePool):  # its use does not grow with the job's age, so pacing would gain nothing
            states = max(in_use, owned, pool.starting_blocks(roster.bounds.rows))
            return Demand(age, UNLIMITED, states, states, owned, prompt_blocks)
        ceiling = roster.width * (roster.windows[index] or math.inf)
        return Demand(age, limit, in_use, ceiling, owned * size, prompt_blocks * size)
