"""A stand-in for CUDA graphs on a CPU, under the engine's own graph cache.

A capture records torch's operations and the backend's kernels with the addresses of their tensors, and a replay runs
those alone. As on a GPU:

- every Python value stays what it was at the capture;
- a capture changes no tensor, and may neither read the device from the host nor upload to it;
- a graph does not keep alive the tensors that existed before it, though here a replay says so if one has gone;
- an output holds only until the next replay of any graph of the same cache;
- where Python interrupts a function, its graphs may pass tensors on, but must be replayed in order.

Host and device are one here, so a copy to the host is known by its spelling, `.cpu()` or `.to("cpu")`. The upload of a
host tensor that was made before the capture goes unseen, and so do a kernel's tensors unless they are its arguments
or lie in tuples, lists, dicts or dataclasses among them.
"""

import dataclasses
import functools
import inspect
import threading
import weakref
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from decodelab.engine.base import graphs
from decodelab.kernels import backend


class NotCapturable(RuntimeError):
    """A RuntimeError, as on a GPU, so the graph cache falls back to running the function plainly."""


class StaleAddress(AssertionError):
    """On a GPU, the replay would have used memory that now belongs to something else."""


class _Thread(threading.local):
    function = None  # the capture of a whole function
    capture = None  # the same, except between two of its graphs


_thread = _Thread()


def _mapped(function, value):
    """`value` with `function` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (tuple, list)):
        items = [_mapped(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {name: _mapped(function, item) for name, item in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **_mapped(function, fields))
    return value


def _tensors(result):
    if isinstance(result, Tensor):
        return [result]
    return [tensor for item in result for tensor in _tensors(item)] if isinstance(result, (tuple, list)) else []


class _Memory:
    """One storage's bytes by their address, which does not keep them alive."""

    def __init__(self, tensor, user):
        storage = tensor.untyped_storage()
        self._owner, self._address = weakref.ref(storage), storage.data_ptr()
        self.bytes = torch._C._construct_storage_from_data_pointer(self._address, storage.device, storage.nbytes())
        self._seen_as, self._by_dtype = (tensor.dtype, tensor.shape, user), {}

    def alias(self, tensor):
        if tensor.dtype not in self._by_dtype:
            self._by_dtype[tensor.dtype] = torch.empty(0, dtype=tensor.dtype).set_(self.bytes)
        return self._by_dtype[tensor.dtype].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def check(self):
        owner = self._owner()
        if self._address and (owner is None or owner.data_ptr() != self._address):
            dtype, shape, user = self._seen_as
            raise StaleAddress(
                f"a graph is replayed after a tensor that it uses was freed or moved: the {dtype} {list(shape)} that "
                f"it first gives to {user}"
            )


class Graph:
    """In place of `torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.calls = []  # each a function, its arguments, and where its new tensors go
        self.borrowed = []  # the memory that existed before the capture
        self.owned = []  # the storages that the capture made
        self.outputs = []  # those of them that anybody else held at its end
        self.pool = None
        self.previous = None  # of the same function; its first graph keeps the memory for them all

    def replay(self):
        for memory in self.borrowed:
            memory.check()
        self.pool.hand_to(self)
        with torch.inference_mode():
            for function, args, kwargs, places in self.calls:
                result = function(*args, **kwargs)
                if places:
                    for place, tensor in zip(places, _tensors(result), strict=True):
                        if place is None:
                            continue
                        assert place.shape == tensor.shape, f"the shape that {function} returns depends on the data"
                        place.copy_(tensor)


class _Pool:
    """The scratch memory that the graphs of one cache share."""

    def __init__(self):
        self._outputs, self._latest = [], None

    def hand_to(self, graph):
        if graph.previous is None:
            _spoil(self._outputs)
            self._outputs = graph.outputs
        elif self._latest() is not graph.previous:
            raise StaleAddress("a graph is replayed after another than the one whose tensors it takes over")
        self._latest = weakref.ref(graph)


def _spoil(storages):
    for storage in storages:
        storage.fill_(0xFF)  # NaN, or -1


class _Capture(TorchDispatchMode):
    """Of one function, into one graph after another.

    Operations do run, since that is the quickest way to their results' shapes. `finish` undoes what they wrote.
    """

    def __init__(self):
        super().__init__()
        self._first = self._graph = None
        self._memory = {}  # by storage, each of which therefore lives until the capture ends
        self._made, self._constants, self._saved = set(), set(), {}

    def go_on_in(self, graph):
        graph.previous, self._first, self._graph = self._graph, self._first or graph, graph

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, traits = kwargs or {}, _traits(operation)
        if traits.rule and (cause := traits.rule(self._is_host_scalar, *args, **kwargs)):
            raise NotCapturable(f"{operation} {cause}, which a graph's capture does not allow")
        if operation is torch.ops.aten.lift_fresh.default:
            self._constants.add(args[0].untyped_storage())
            return args[0]
        for index, name in traits.writes:
            _mapped(self._save, args[index] if index < len(args) else kwargs.get(name))
        result = operation(*args, **kwargs)
        if not (traits.views and self._is_view(result, args[0])):
            self._record(operation, operation, args, kwargs, result)
        return result

    def kernel(self, name, function, args, kwargs):
        """One opaque call, which may write to any of its arguments."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            _mapped(self._save, (args, kwargs))
            result = function(*args, **kwargs)
            self._record(f"the kernel {name}", function, args, kwargs, result)
        return result

    def finish(self):
        graph = self._first
        for storage, saved in self._saved.items():
            storage.copy_(saved)
        graph.owned = [*self._made, *self._constants]
        graph.borrowed = [memory for storage, memory in self._memory.items() if storage not in self._made]
        graph.outputs = [storage for storage in self._made if torch._C._storage_Use_Count(storage._cdata) > 1]
        _spoil(graph.outputs)
        self._memory, self._saved = {}, {}

    def _record(self, user, function, args, kwargs, result):
        def alias(tensor):
            storage = tensor.untyped_storage()
            if storage not in self._memory:
                self._memory[storage] = _Memory(tensor, user)
            return self._memory[storage].alias(tensor)

        args, kwargs, results = _mapped(alias, args), _mapped(alias, kwargs), _tensors(result)
        new = {tensor.untyped_storage() for tensor in results if tensor.untyped_storage() not in self._memory}
        self._made |= new
        places = [alias(tensor) if tensor.untyped_storage() in new else None for tensor in results] if new else None
        self._graph.calls.append((function, args, kwargs, places))

    def _save(self, tensor):
        storage = tensor.untyped_storage()
        if storage not in self._made and storage not in self._saved:
            self._saved[storage] = storage.clone()
        return tensor

    def _is_host_scalar(self, value):
        return not isinstance(value, Tensor) or value.untyped_storage() in self._constants

    @staticmethod
    def _is_view(result, base):
        return all(tensor.untyped_storage() is base.untyped_storage() for tensor in _tensors(result))


_SYNC, _UPLOAD = "makes the host wait for the device", "uploads from the host"


def _masks(indices):
    return [index for index in indices if index is not None and index.dtype in (torch.bool, torch.uint8)]


def _index_put(is_host_scalar, tensor, indices, value, accumulate=False):
    if not _masks(indices):
        return is_host_scalar(value) and _UPLOAD
    becomes_masked_fill = is_host_scalar(value) and not accumulate and sum(i is not None for i in indices) == 1
    return not becomes_masked_fill and _SYNC


def _repeat_interleave(is_host_scalar, tensor, repeats=None, *_, output_size=None):
    return output_size is None and not isinstance(repeats, int) and _SYNC


def _always(*args, **kwargs):
    return _SYNC


# Why CUDA would refuse an operation with these arguments, where torch's tags do not tell.
_RULES = {
    "lift_fresh": lambda is_host_scalar, tensor: tensor.ndim > 0 and _UPLOAD,
    "index": lambda is_host_scalar, tensor, indices: _masks(indices) and _SYNC,
    "index_put": _index_put,
    "masked_fill": lambda is_host_scalar, tensor, mask, value: not is_host_scalar(value) and _SYNC,
    "index_fill": lambda is_host_scalar, tensor, dim, index, value: not is_host_scalar(value) and _SYNC,
    "repeat_interleave": _repeat_interleave,
    "one_hot": lambda is_host_scalar, tensor, num_classes=-1: num_classes < 0 and _SYNC,
    "where": lambda is_host_scalar, condition, *choices, **_: not choices and _SYNC,
    "is_nonzero": _always,
    "nonzero_numpy": _always,
}


@dataclasses.dataclass(frozen=True)
class _Traits:
    rule: object
    writes: list  # the place and name of each argument that it changes
    views: bool  # whether it may return a view of its first argument


@functools.cache
def _traits(operation):
    schema, tags = operation._schema, set(operation.tags)
    asks = tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    rule = _RULES.get(operation.overloadpacket.__name__.rstrip("_"), _always if asks else None)
    if torch.Tag.inplace_view in tags:
        return _Traits(rule, [], True)
    writes = [(i, one.name) for i, one in enumerate(schema.arguments) if one.alias_info and one.alias_info.is_write]
    return _Traits(rule, writes, operation.is_view)


def _names_host(args, kwargs):
    return any(isinstance(value, str) and value == "cpu" for value in (*args, kwargs.get("device")))


class _Transfers(TorchFunctionMode):
    """Refuses the copies between host and device that, on a CPU, never reach the dispatcher.

    It also denies `is_cpu`, behind which code may look at values that on a GPU it would leave alone.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name, cause = kwargs or {}, function.__name__, None
        if name == "__get__" and function.__self__ is Tensor.is_cpu:
            return False
        if name in ("tolist", "numpy", "__array__", "__repr__", "cpu") or (name == "to" and _names_host(args, kwargs)):
            cause = _SYNC
        elif name == "new_tensor" or (name in ("tensor", "as_tensor") and kwargs.get("device") is not None):
            cause = None if isinstance(args[-1], Tensor) else _UPLOAD
        if cause:
            raise NotCapturable(f"{name}() {cause}, which a graph's capture does not allow")
        return function(*args, **kwargs)


def opaque(name, function):
    """`function` as a kernel, which a capture records as one call and does not look into."""
    parameters = list(inspect.signature(function).parameters)

    def kernel(*args, **kwargs):
        if _thread.capture is None:
            return function(*args, **kwargs)
        # A GPU has no packed weights, which are found by the identity of tensors that a graph does not hold.
        if "packed" in parameters:
            args, kwargs = (), dict(zip(parameters, args, strict=False)) | kwargs | {"packed": None}
        return _thread.capture.kernel(name, function, args, kwargs)

    return kernel


class _Attention:
    """torch's version derives tables from its layout once, so each replay needs a new one."""

    def __init__(self, layout):
        opaque("Attention", self._begin)(layout)

    def __call__(self, *args, **kwargs):
        return opaque("Attention", self._attend)(*args, **kwargs)

    def _begin(self, layout):
        self._real = backend.TORCH.Attention(layout)

    def _attend(self, *args, **kwargs):
        return self._real(*args, **kwargs)


def _static_backend():
    kernels = {name: opaque(name, value) for name, value in vars(backend.TORCH).items() if callable(value)}
    return dataclasses.replace(backend.TORCH, **kernels | {"static": True, "Attention": _Attention})


@contextmanager
def installed(patch):
    """Within this, a CPU engine runs ahead and from graphs. Yields the list of errors that ended a capture.

    The graph cache only logs those, so any that a test leaves in the list fails it.
    """
    refused, pools, static, to = [], weakref.WeakKeyDictionary(), _static_backend(), Tensor.to
    whole = graphs.Graphs._capture

    @contextmanager
    def capturing(cache, graph):
        graph.pool = pools.setdefault(cache, _Pool())
        capture = _thread.capture = _thread.function
        capture.go_on_in(graph)
        try:
            with _Transfers(), capture:
                yield
        except RuntimeError as error:
            refused.append(error)
            raise
        finally:
            _thread.capture = None

    def capture_function(*given):
        _thread.function = _Capture()
        try:
            whole(*given)
        finally:
            _thread.function.finish()
            _thread.function = None

    @functools.wraps(to)
    def copying_to(tensor, *args, **kwargs):
        return to(tensor, *args, **kwargs | {"copy": True} if _names_host(args, kwargs) else kwargs)

    patch.setattr(backend, "choose", lambda device: static)
    patch.setattr(graphs, "_DEVICE_TYPES", {"cpu"})
    patch.setattr(graphs.Graphs, "_capturing", capturing)
    patch.setattr(graphs.Graphs, "_capture", capture_function)
    patch.setattr(graphs, "_noting_waits", lambda: nullcontext([]))  # here the capture finds them
    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(torch.cuda, "synchronize", lambda device=None: None)
    patch.setattr(Tensor, "to", copying_to)
    patch.setattr(Tensor, "cpu", lambda tensor: tensor.to("cpu"))
    try:
        yield refused
    finally:
        for cache in list(pools):  # an engine may outlive the test
            cache.clear()
    if refused:
        raise AssertionError(f"a function ran without its graph: {refused[0]}") from refused[0]
