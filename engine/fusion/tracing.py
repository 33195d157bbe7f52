"""Reading what a module computes, by running its forward method on symbols in place of tensors.

The result is a **term**: a tuple of an operation's name and its operands, such as
`("mul", ("linear", up_proj, INPUT), ("silu", ("linear", gate_proj, INPUT)))`. The two operands of a sum or a product
are sorted by their operations' names. Branches on the module's settings are taken as they would be in a pass.

A symbol has no values and no sizes, and knows only the operations in this file. A rule that acts at large values or at
late positions therefore ends the trace, although no trial would meet it. Operations that only rearrange values leave a
term as it is. They act alike on all values, so a trial does settle them.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

Term = tuple[Any, ...]

INPUT: Term = ("input",)  # the module's first argument
COS: Term = ("cos",)
SIN: Term = ("sin",)
_SIZE: Term = ("size",)
_LENGTH: Term = ("length",)  # the one size of which anything is known: it is positive, and the whole token axis
_COMPARES = "it compares sizes or values"
_ROTARY = "position_embeddings"
_TRACED_ATTENTION = "decodelab_trace"
_ATTENTION_SETTINGS = {"scaling", "softcap", "s_aux"}  # the options that paged attention reads
_REARRANGING = {"view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute"}


class Unfit(Exception):
    """Why a module cannot be fused, as a clause: "it calls clamp"."""


class Rounded(tuple):
    """A term whose value has been cast to the dtype of the module's input. It equals the plain term."""


class Piece(tuple):
    """A term of which the value is one piece, by `chunk` or `split`. It equals the plain term."""

    place: int


class Call(NamedTuple):
    """A module's call in a real pass."""

    args: tuple
    kwargs: dict[str, Any]
    output: Any

    @property
    def input(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs.get("hidden_states")  # type: ignore[return-value]


class Trace:
    """Of one call of one module. Its children are operations of their own, unless they have no weights.

    `leaves` gives the name of each child's operation and what stands for it in terms, and `calls` their real calls.
    """

    def __init__(
        self, call: Call, leaves: Callable[[nn.Module], tuple[str, object] | None], calls: Mapping[nn.Module, Call]
    ) -> None:
        self.call, self._leaves, self._calls = call, leaves, calls
        self.rearranges = False
        self.computes = False  # whether it does more than pass tensors between its children

    def run(self, module: nn.Module, method: str = "forward") -> Any:
        """The term of the result, or a tuple of terms if the result is one."""
        args = [self._argument(str(place), value) for place, value in enumerate(self.call.args)]
        kwargs = {name: self._argument(name, value) for name, value in self.call.kwargs.items()}
        try:
            return _term(self._inline(module, method, *args, **kwargs))
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise Unfit("it needs its tensors' sizes or values") from error

    def _argument(self, name: str, value: Any) -> Any:
        if value is self.call.input:
            return Symbol(self, INPUT)
        if name == _ROTARY and isinstance(value, tuple) and len(value) == 2:
            return Symbol(self, COS), Symbol(self, SIN)
        return value if value is None or isinstance(value, bool | str) else Symbol(self, ("argument", name))

    def _inline(self, module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
        stand_in = object.__new__(type(module))
        state = vars(stand_in)
        state.update(vars(module))
        for table in ("_parameters", "_buffers"):
            state[table] = {
                name: None if tensor is None else Symbol(self, ("parameter", name))
                for name, tensor in state[table].items()
            }
        state["_modules"] = {name: child and _Child(self, child) for name, child in module._modules.items()}
        if "config" in state:
            state["config"] = _Config(state["config"])
        before = dict(state)
        result = getattr(type(module), method)(stand_in, *args, **kwargs)
        if len(state) != len(before) or any(state[name] is not value for name, value in before.items()):
            raise Unfit("it sets its own attributes")
        return result

    def child(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (leaf := self._leaves(module)) is None:
            return self._inline(module, "forward", *args, **kwargs)
        x, *others = args or [kwargs.pop("hidden_states")]
        if leaf[0] == "attention":  # its own trace has shown that it reads no other arguments
            others, kwargs = [kwargs.get(_ROTARY), kwargs.get("paged")], {}
        result = Symbol(self, (*leaf, _term(x), *map(_term, others), *_term(tuple(kwargs.items()))))
        if (call := self._calls.get(module)) is None or not isinstance(call.output, tuple):
            return result
        return tuple(Symbol(self, ("item", result.term, place)) for place in range(len(call.output)))


class _Child:
    def __init__(self, trace: Trace, module: nn.Module) -> None:
        self._trace, self._module = trace, module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._trace.child(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if callable(value):
            raise Unfit(f"it reaches into its {type(self._module).__name__}")
        return value


class _Config:
    _attn_implementation = _TRACED_ATTENTION

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _operator(name: str, reverse: bool = False) -> Callable[..., Any]:
    def method(self: "Symbol", *operands: Any) -> Any:
        return self.apply(name, *((*operands, self) if reverse else (self, *operands)))

    return method


def _refusal(cause: str) -> Any:
    def method(*_: Any) -> Any:
        raise Unfit(cause)

    return method


class Symbol:
    """Stands in for a tensor, for one of its sizes, or for an argument that is only passed on."""

    __slots__ = ("term", "trace")

    def __init__(self, trace: Trace, term: Term) -> None:
        self.trace, self.term = trace, term

    __add__, __radd__ = _operator("add"), _operator("add", reverse=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reverse=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reverse=True)
    __truediv__, __floordiv__, __pow__, __neg__ = map(_operator, ("div", "floor_divide", "pow", "neg"))
    __bool__ = __eq__ = __le__ = __ge__ = _refusal(_COMPARES)
    __iter__ = __contains__ = __setitem__ = _refusal("it reads or sets an argument's items")

    def __gt__(self, other: Any) -> bool:
        if self.term is not _LENGTH or not _is_zero(other):
            raise Unfit(_COMPARES)
        return True

    def __lt__(self, other: Any) -> bool:
        return not self > other

    def __getitem__(self, index: Any) -> "Symbol":
        """A range of the last axis only, since one of tokens may first cut something off in a long pass."""
        match index:
            case (first, slice()) if first is Ellipsis:
                return self.apply("view", self)
        raise Unfit("it indexes a tensor")

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device"):
            return getattr(self.trace.call.input, name)
        if name == "shape":
            axes = self.trace.call.input.ndim
            by_token = self.term is INPUT and axes == 3 and not self.trace.rearranges
            return tuple(Symbol(self.trace, _LENGTH if by_token and axis == 1 else _SIZE) for axis in range(axes))
        if name.startswith("__"):
            raise AttributeError(name)
        if not callable(getattr(Tensor, name, None)):  # a method in its place would send a branch the wrong way
            raise Unfit(f"it reads an argument's {name}")
        return partial(self.apply, name, self)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [one for several in given if isinstance(several, list | tuple) for one in several]
        symbol = next(one for one in given if isinstance(one, Symbol))
        return symbol.apply(function.__name__, *args, **kwargs or {})

    def apply(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """The result of torch's function or method `name`."""
        x, trace = args[0], self.trace
        if name == "size":
            return x.shape if len(args) == 1 else x.shape[args[1]]
        if name in ("add", "sub", "mul", "floor_divide") and all(map(_is_size, args)):
            return x if name == "sub" and _is_zero(args[1]) else Symbol(trace, _SIZE)
        if name == "tensor_split" and _term(args[1]) == (_LENGTH,) and kwargs == {"dim": 1}:
            return x, Symbol(trace, ("nothing",))
        if name == "cat" and len(x) == 1:
            return x[0]
        if name in ("contiguous", "float") or (name == "dropout" and kwargs.get("training") is False):
            return x
        if name in ("to", "type", "type_as"):
            return _cast(*args, **kwargs)
        if name in _REARRANGING:
            trace.rearranges = True
            return x
        if name in ("chunk", "split"):
            trace.rearranges = True
            return _pieces(name, *args, **kwargs)
        if name not in _OPERATIONS:
            raise Unfit(f"it calls {name}")
        trace.computes = True
        term = _OPERATIONS[name](*args, **kwargs)
        if name == "topk":
            return tuple(Symbol(trace, ("item", term, place)) for place in range(2))
        return (Symbol(trace, term), None) if name == "delta_rule" else Symbol(trace, term)


def _term(value: Any) -> Any:
    if isinstance(value, Symbol):
        return value.term
    if isinstance(value, Tensor):
        raise Unfit("it computes with further tensors")
    return tuple(map(_term, value)) if isinstance(value, tuple | list) else value


def _is_size(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Symbol) and value.term in (_SIZE, _LENGTH))


def _is_zero(value: Any) -> bool:
    return type(value) is int and value == 0


def _cast(x: Symbol, dtype: Any) -> Symbol:
    if isinstance(dtype, Symbol) or dtype == x.dtype:
        return Symbol(x.trace, Rounded(x.term))
    if dtype not in (torch.float32, x.device):
        raise Unfit(f"it casts to {dtype}")
    return x


def _last_axis(dim: int) -> None:
    if dim != -1:
        raise Unfit("it works along another axis than the last")


def _pieces(name: str, x: Symbol, sizes: Any, dim: int = 0) -> tuple[Symbol, ...]:
    _last_axis(dim)
    terms = [Piece(x.term) for _ in range(sizes if name == "chunk" else len(sizes))]
    for place, term in enumerate(terms):
        term.place = place
    return tuple(Symbol(x.trace, term) for term in terms)


def _commuting(name: str, left: Any, right: Any) -> Term:
    terms = [("number", float(one)) if type(one) in (int, float) else _term(one) for one in (left, right)]
    if name == "mul" and ("number", 1.0) in terms:
        return terms[terms[0] == ("number", 1.0)]
    return name, *sorted(terms, key=lambda term: term[0])


def _reduction(name: str, x: Symbol, dim: int, keepdim: bool = False) -> Term:
    _last_axis(dim)
    return (name, x.term) if keepdim else (f"flat {name}", x.term)


def _softmax(x: Symbol, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Term:
    _last_axis(dim)
    return "softmax", x.term


def _topk(x: Symbol, k: int, dim: int = -1) -> Term:
    _last_axis(dim)
    return "topk", x.term, _term(k)


def _cat(parts: list[Symbol], dim: int = 0) -> Term:
    _last_axis(dim)
    return "cat", *_term(parts)


def _convolve(
    conv1d: _Child, x: Symbol, cache: None, layer: int, activation: str | None = None, **options: Any
) -> Term:
    return "convolve", conv1d._module, x.term, activation, _term(options.get("paged"))


def _delta_rule(query: Symbol, key: Symbol, value: Symbol, g: Symbol, beta: Symbol, **options: Any) -> Term:
    return "delta_rule", *_term([query, key, value, g, beta, options.get("paged")])


_OPERATIONS: dict[str, Callable[..., Term]] = {
    "add": partial(_commuting, "add"),
    "mul": partial(_commuting, "mul"),
    "div": lambda x, by: ("div", _term(x), _term(by)),
    "neg": lambda x: ("neg", x.term),
    "pow": lambda x, power: ("rsqrt", x.term) if _term(power) == -0.5 else ("pow", x.term, _term(power)),
    "rsqrt": lambda x: ("rsqrt", x.term),
    "mean": partial(_reduction, "mean"),
    "sum": partial(_reduction, "sum"),
    "exp": lambda x: ("exp", x.term),
    "sigmoid": lambda x: ("sigmoid", x.term),
    "softplus": lambda x: ("softplus", x.term),
    "silu": lambda x, inplace=False: ("silu", x.term),
    "gelu": lambda x, approximate="none": ("gelu_tanh" if approximate == "tanh" else "gelu", x.term),
    "linear": lambda x, weight: ("matmul", _term(x), _term(weight)),
    "softmax": _softmax,
    "topk": _topk,
    "cat": _cat,
    "convolve": _convolve,  # these two are in architectures/recurrent.py
    "delta_rule": _delta_rule,
}


def _attend(_: Any, query: Symbol, key: Any, value: Any, attention_mask: Any, **options: Any) -> tuple[Symbol, None]:
    """The term ends with its options. The module's own arguments, passed on as they came, are seldom among them."""
    trace, own = query.trace, {}
    for name, option in {"attention_mask": attention_mask, **options}.items():
        term = _term(option)
        passed_on = term == ("argument", name) or trace.call.kwargs.get(name) is term
        if term is not None and (name in _ATTENTION_SETTINGS or not passed_on):
            own[name] = term
    trace.computes = True
    return Symbol(trace, ("attend", query.term, _term(key), _term(value), own)), None


AttentionInterface.register(_TRACED_ATTENTION, _attend)
