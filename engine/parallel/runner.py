"""A runner whose model and pools are spread over the ranks. Only rank 0's knows of requests, rows and blocks."""

import itertools
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from decodelab.engine.base.staging import Tensors
from decodelab.engine.models import fingerprint, support
from decodelab.engine.models.hooks import hooked_modules, hooks_made
from decodelab.engine.models.model import PagedModel
from decodelab.engine.models.patches import Code
from decodelab.engine.parallel.local_model import guard_against_lone_calls, local_model
from decodelab.engine.parallel.mirror import Address, Member, Mirror, Mode, Owner, mirrored, mode, working
from decodelab.engine.runner.input_embeddings import Fed
from decodelab.engine.runner.runner import Batch, PagedRunner, Runner
from decodelab.engine.scheduling.pool_sizing import free_bytes


class ShardedRunners(Owner):
    """Makes the runners of one engine. A model that is not sharded, such as a draft, runs on rank 0 alone."""

    def __init__(self, model: Any, block_size: int, mirror: Mirror) -> None:
        super().__init__(mirror, model.device)
        self._model, self._block_size, self._numbers = model, block_size, itertools.count()
        self._has_first = False
        for guard in guard_against_lone_calls(model):
            weakref.finalize(self, guard.remove)

    def __call__(self, model: Any) -> Runner:
        if not support.is_sharded(model):
            return PagedRunner(model, self._block_size)
        if vars(model) is not vars(self._model):
            raise ValueError("a companion cannot be sharded; load it whole, and it runs on rank 0")
        # Every rank makes its engine, and so the first runner, without being told to.
        with working(mode() if self._has_first else Mode.TOGETHER):
            self._has_first, made = True, self._make()
        if isinstance(made, BaseException):
            raise made
        # A follower's own engine takes no step, and must not hold on to the pools.
        return Runner(made.model, self._block_size) if self.mirror.follows else made

    def close(self) -> None:
        super().close()
        self._model = None

    @mirrored
    def _make(self) -> Runner | BaseException:
        mirror, address, made = self.mirror, (*self.address, next(self._numbers)), list[_Runner]()
        with working(Mode.APART), torch.inference_mode(False):
            error = mirror.ranks.first_error(
                lambda: made.append(_Runner(self._model, self._block_size, mirror, address))
            )
        if error:
            return error
        if mirror.follows:
            self.kept[address] = made[0]
        else:
            mirror.release_with(made[0], address)
        return made[0]


class _Runner(PagedRunner, Member):
    def __init__(self, model: Any, block_size: int, mirror: Mirror, address: Address) -> None:
        super().__init__(model, block_size, partial(_Model, mirror=mirror, address=(*address, "model")))
        self.join(mirror, address, self.model.device)
        for index, pool in enumerate(self.cache.pools):  # weakly, so that its memory goes with the runner
            own = weakref.proxy(self), index
            vars(pool).update(resize=partial(_Runner._resize, *own), copy=partial(_Runner._copy, *own))

    def score(self, plan: Tensors, batch: Batch, keep: Tensor | None = None) -> Tensor:
        if fed := batch.fed:
            fed = _only_used(fed._replace(line=fed.line.gather(1, (batch.length * batch.live)[:, None])))
            fed = fed._replace(line=fed.line.expand_as(batch.fed.line))
        sent = batch._replace(fed=fed, hidden=None, logits=None)
        return self._score(plan, sent, keep, hidden=batch.hidden, logits=batch.logits)

    def prefill(
        self, plan: Tensors, tile_size: int, logits: bool = False, fed: Sequence[Fed | None] = (), **layout: Any
    ) -> Tensor:
        return self._prefill(plan, tile_size, logits, [_only_used(one) for one in fed if one], layout)

    @mirrored
    def _score(self, plan: Tensors, batch: Batch, keep: Tensor | None, **outputs: Any) -> Tensor:
        return super().score(plan, batch._replace(**outputs), keep)

    @mirrored
    def _prefill(self, plan: Tensors, tile_size: int, logits: bool, fed: list[Fed], layout: dict[str, Any]) -> Tensor:
        return super().prefill(plan, tile_size, logits, fed, **layout)

    @mirrored
    def _copy(self, index: int, source: np.ndarray, target: np.ndarray) -> None:
        pool: Any = self.cache.pools[index]
        type(pool).copy(pool, source, target)

    def _resize(self, index: int, blocks: int, through_host: bool = False) -> None:
        """Each rank sees for itself whether it must go through the host."""
        if error := self._resize_all(index, blocks):
            raise error

    @mirrored
    def _resize_all(self, index: int, blocks: int) -> BaseException | None:
        """If any rank lacks the memory, all keep the old size."""
        pool = self.cache.pools[index]
        before = pool.blocks.size

        def resize(blocks: int) -> None:
            type(pool).resize(pool, blocks, through_host=blocks * pool.block_bytes > 0.95 * free_bytes(pool.device))

        error = self.mirror.ranks.first_error(partial(resize, blocks))
        if error and pool.blocks.size != before:
            resize(before)
        pool.return_to_device()
        if self.mirror.follows and pool.device.type == "cuda":
            torch.cuda.empty_cache()
        return error


def _only_used(fed: Fed) -> Fed:
    """A vector for each token, in place of all those that the engine has stored."""
    line = fed.line.flatten()
    places = torch.arange(1, len(line) + 1, device=line.device) * (line > 0)
    return Fed(pad(fed.vectors[line], (0, 0, 1, 0)), places.view_as(fed.line))


class _Model(PagedModel, Member):
    may_pack = False  # a follower would not learn when to pack its weights anew

    def __init__(self, model: Any, mirror: Mirror, address: Address) -> None:
        super().__init__(local_model(model, mirror, address))
        self.join(mirror, address, self.device)
        self.fingerprint = _Fingerprint(self._model, self.backend)
        self.fingerprint.join(mirror, (*address, "#"), self.device)
        self._sharded, self._sharded_code = model, Code(model)
        self._as_made = self._as_it_is()
        if any(path.endswith(".experts") for path, _ in model.named_modules()):
            self.slow_paths.append("its experts: whole on every rank")

    def follows(self, model: Any) -> bool:
        """On every rank. A follower leaves it to rank 0 to ask."""
        return self.mirror.follows or self._all_follow()

    def catch_up(self) -> bool:
        latest, self._hooks_made = self._hooks_made, hooks_made()
        if not self._sharded_code.unchanged() or (latest != self._hooks_made and hooked_modules(self._sharded)):
            raise support.unshardable("it has got a hook or a patch in the middle of a call")
        return False

    @mirrored
    def _all_follow(self) -> bool:
        return all(self.mirror.ranks.exchange(self._sharded_code.unchanged() and self._as_it_is() == self._as_made))

    def _as_it_is(self) -> list[object]:
        places = [getattr(weight, "_local_tensor", weight).data_ptr() for weight in self._sharded.parameters()]
        return [*fingerprint.structure(self._sharded, self._sharded_code), *places]


class _Fingerprint(fingerprint.Fingerprint, Member):
    """Of every rank's weights."""

    def start(self) -> list[Tensor]:
        return self._of_all()

    @mirrored
    def _of_all(self) -> list[Tensor]:
        ranks = self.mirror.ranks
        return [ranks.gather(total, ranks.size * len(total)) for total in super().start()]
