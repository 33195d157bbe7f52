"""A loop's groups: which one each open request is in, and the idle ones whose graphs wait for later calls."""

from collections.abc import Callable, Hashable, Iterator

from decodelab.engine.processors.params import ProcessorParams
from decodelab.engine.records.history import History
from decodelab.engine.results.result import Stats
from decodelab.engine.scheduling.job import OpenRequest
from decodelab.engine.scheduling.scheduler import Scheduler
from decodelab.engine.step.buffers import LEAST_TOKEN_BUFFER, GraphBuffers
from decodelab.engine.step.group import Group, group_key

_MOST_IDLE = 16


class Groups:
    """Iterating gives those that have open requests."""

    def __init__(self, buffers: GraphBuffers, drop_graphs: Callable[[], None]) -> None:
        self.histories: dict[Group, History] = {}
        self._buffers, self._drop_graphs = buffers, drop_graphs
        self._busy: dict[Hashable, Group] = {}  # by `_place_of`
        self._idle: list[Group] = []
        # Idle groups whose graphs hold a caller's own objects, such as a reward model, with the stats of that call.
        self._private: dict[Group, Stats] = {}
        self._params, self._repack_at = ProcessorParams(), 0

    def __iter__(self) -> Iterator[Group]:
        return iter(self._busy.values())

    def join(self, request: OpenRequest, scheduler: Scheduler) -> Group:
        key = group_key(request)
        if (group := self._busy.get(place := _place_of(key, request))) is None:
            group = self._take_idle(key, request.stats) or Group(key, self._buffers, scheduler, request)
            self._busy[place], self.histories[group] = group, History()
        group.requests[request] = self._params.line(request)
        return group

    def leave(self, request: OpenRequest, group: Group) -> None:
        del group.requests[request]
        if group.requests:
            return
        del self._busy[_place_of(group.key, request)], self.histories[group]
        if request.bounds.calls_host and not request.is_span:  # a program's next span may need the same graphs
            group.forget_graphs()
        elif group.captured:
            if len(self._idle) == _MOST_IDLE:
                self.drop_idle()
            self._idle.append(group)
            if request.bounds.calls_host:
                self._private[group] = request.stats

    def forget_call(self, stats: Stats) -> None:
        """The call with these `stats` has ended."""
        for group in [group for group, owner in self._private.items() if owner is stats]:
            del self._private[group]
            self._idle.remove(group)
            group.forget_graphs()

    def drop_idle(self) -> None:
        self._idle.clear()
        self._private.clear()
        self._drop_graphs()

    def send_params(self) -> None:
        """Give the device what the requests that have joined need in the token buffer."""
        self._buffers.send(self._params)

    def repack(self, afresh: bool) -> None:
        """The token buffer only grows, so from time to time it starts anew with what the open requests need.

        With `afresh`, it also does whenever there are none.
        """
        if (self._busy or not afresh) and self._params.size < self._repack_at:
            return
        self._params = ProcessorParams()
        for group in self:
            group.requests = {request: self._params.line(request) for request in group.requests}
            if group.roster.jobs:
                group.describe(list(group.roster.jobs.values()))
        self.send_params()
        self._repack_at = max(LEAST_TOKEN_BUFFER // 2, 2 * self._params.size)

    def _take_idle(self, key: Hashable, stats: Stats) -> Group | None:
        for group in reversed(self._idle):
            if group.key == key and self._private.get(group, stats) is stats:
                self._idle.remove(group)
                self._private.pop(group, None)
                return group
        return None


def _place_of(key: Hashable, request: OpenRequest) -> Hashable:
    """The caller's own code runs only among the requests of its call, so that its exceptions can end just that call."""
    return key, id(request.stats) if request.runs_users_code else None
