"""Processes that stand for the ranks of torchrun. They talk over loopback, and stay up for many cases."""

import faulthandler
import multiprocessing
import os
import socket
import traceback
from contextlib import chdir, contextmanager
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from decodelab.engine.parallel import mirror, ranks
from decodelab.engine.scheduling import roster
from decodelab.kernels import backend
from tests import replayed_graphs

_PATIENCE = 200 if torch.cuda.is_available() else 40  # seconds; a GPU's kernels must be compiled


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class World:
    """With a GPU, all its ranks share that."""

    def __init__(self, size, folder, backend="gloo"):
        # A fork saves each rank its imports, but cannot use a GPU.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(["tests.ranks", "tests.models", "decodelab.experiments.cli"])
        self.size, self._logs, port = size, [folder / f"rank {rank}.log" for rank in range(size)], free_port()
        self._pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            given = rank, size, port, backend, theirs, self._logs[rank]
            self.processes.append(context.Process(target=_serve, args=given, daemon=True))
            with chdir(Path(__file__).parents[1]):  # from where the server imports
                self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def outcomes(self, function, *arguments):
        """For each rank: ("returned", the value), ("raised", the traceback) or ("ended", all that it has printed)."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        found = []
        for rank, pipe in enumerate(self._pipes):
            if not wait([pipe], _PATIENCE):
                self.__exit__()
                pytest.fail(f"rank {rank} hangs, after {found}:\n" + "\n".join(map(self.printed, range(self.size))))
            try:
                found.append(pipe.recv())
            except (EOFError, ConnectionError):
                found.append(("ended", self.printed(rank)))
        return found

    def run(self, function, *arguments):
        """What `function` returns on each rank."""
        found = self.outcomes(function, *arguments)
        assert {how for how, _ in found} == {"returned"}, "\n".join(str(what) for _, what in found)
        return [value for _, value in found]

    def printed(self, rank):
        return self._logs[rank].read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()


def _serve(rank, size, port, backend, pipe, log):
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size), MASTER_PORT=str(port))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # or, with few cores, gloo's thread would displace the one whose lock it spins on
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group(backend)
    while True:
        function, arguments = pipe.recv()
        faulthandler.dump_traceback_later(_PATIENCE - 5, file=2)
        try:
            pipe.send(("returned", function(*arguments)))
        except BaseException:
            pipe.send(("raised", traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def paced(pace):
    """As the fixture `pace`, in a rank. On a CPU, "ahead" has the collectives inside the graphs, as NCCL does."""
    with pytest.MonkeyPatch.context() as patch:
        if pace == "in_step":
            patch.setattr(backend, "choose", lambda device: backend.TORCH)
        if pace == "in_step" or torch.cuda.is_available():
            yield
            return
        send, span = mirror.Mirror.send, roster.Roster.span

        def send_unseen(*given):
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                send(*given)

        def as_a_kernel(_, collective, *tensors):
            replayed_graphs.opaque("a collective", lambda *given: collective(*given) and None)(*tensors)

        patch.setattr(mirror.Mirror, "send", send_unseen)
        patch.setattr(ranks.Ranks, "_run", as_a_kernel)
        patch.setattr(roster.Roster, "span", lambda one, lines, more=0: span(one, lines, more + one.bounds.chain))
        with replayed_graphs.installed(patch):
            yield
