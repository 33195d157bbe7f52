"""A strategy that is written as a coroutine over nodes. docs/programs.md is the manual."""

import inspect
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, ClassVar

from decodelab.decoding.node import Node
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.search import Main, PathOutput, Place, Search
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.result import Output

Returned = Node | Output | Sequence[Node | Output]
Function = Callable[..., Coroutine[Any, Any, Returned]]


class Program(Strategy):
    """What `@program` makes. For one that checks its arguments at once, write a frozen dataclass with `run`."""

    async def run(self, node: Node) -> Returned:
        """From the request's root to its outputs, best first."""
        raise NotImplementedError(f"{type(self).__name__} must define async def run(self, node)")

    def as_program(self) -> Main:
        return self._outputs

    def bounds(self, max_new_tokens: int) -> Bounds:
        """Each of its spans has its own."""
        return Bounds(rows=1)

    def step_batch(self, rows: Rows) -> Branches:
        raise TypeError(f"{type(self).__name__} is a program, so it takes no steps that another strategy could use")

    async def _outputs(self, search: Search) -> list[PathOutput]:
        returned = await self.run(Node(search, Place(search.root), search.seed))
        outputs = []
        for one in returned if isinstance(returned, list | tuple) else [returned]:
            if not isinstance(output := one.output() if isinstance(one, Node) else one, PathOutput):
                raise TypeError(
                    f"{type(self).__name__} must return a node, a node.output(...) or a list of those, not {one!r:.60}"
                    + "; an await may be missing" * inspect.isawaitable(one)
                )
            if output.path.cut(search.root.length).segment is not search.root.segment:
                raise ValueError(f"{type(self).__name__} has returned a node that does not come from its root")
            outputs.append(output)
        return outputs


class _FunctionProgram(Program):
    """Its arguments are not attributes, since they may have the names of a strategy's methods."""

    __wrapped__: ClassVar[Function]
    __signature__: ClassVar[inspect.Signature]  # without the node

    def __init__(self, *positional: object, **named: object) -> None:
        try:
            self._arguments = self.__signature__.bind(*positional, **named)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}(): {error}") from None
        self._arguments.apply_defaults()

    async def run(self, node: Node) -> Returned:
        return await type(self).__wrapped__(node, *self._arguments.args, **self._arguments.kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FunctionProgram) and type(other) is type(self) and other._arguments == self._arguments

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._arguments.arguments.items())})"


def program(function: Function) -> Callable[..., Program]:
    """Makes a strategy of an `async def` that gets a request's root. Its other parameters become the arguments."""
    if not inspect.iscoroutinefunction(function):
        raise TypeError(f"a program must be an async def, and {getattr(function, '__name__', function)!r} is not")
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise TypeError(f"the program {function.__name__} must take the root node as its first parameter")
    members = {name: getattr(function, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__wrapped__": staticmethod(function), "__signature__": signature.replace(parameters=parameters[1:])}
    return type(function.__name__, (_FunctionProgram,), members)
