"""Running the caller's forward hooks and custom layers in the engine's copy of a model.

A hooked module stays captured, and only its hooks run between two graphs. A decoder layer with a patch or a custom
module runs there whole. Either gets copies of the real part of each tensor, since a batch may be padded and its
memory is soon overwritten. What it returns or edits is written back.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.hooks import RemovableHandle

from decodelab.engine.base.graphs import between_graphs
from decodelab.engine.models.attention import ForwardContext, Written
from decodelab.engine.models.patches import STOCK
from decodelab.engine.models.shallow_copy import at_rest, original_of, refresh, shallow_copy
from decodelab.engine.models.support import unsupported

_OURS = "paged"  # the forward argument that carries the engine's context
_TRIAL = 2, 7  # a batch and a length that a model seldom has as sizes of its own

_Real = tuple[slice, slice] | None  # the rows and positions that are no padding


def kinds(state: dict[str, Any]) -> tuple[bool, bool]:
    """Whether the module with these attributes has pre-hooks, and forward hooks. The libraries' own only record."""
    return _any_custom(state["_forward_pre_hooks"]), _any_custom(state["_forward_hooks"])


def _any_custom(table: dict[int, Callable]) -> bool:
    return bool(table) and not all(str(getattr(one, "__module__", "")).startswith(STOCK) for one in table.values())


def has_hooks(module: nn.Module) -> bool:
    return any(kinds(vars(module)))


def hooked_modules(model: Any) -> dict[str, tuple[bool, bool]]:
    """The `kinds` of each, by its path."""
    with at_rest():
        return {path: kinds(vars(module)) for path, module in model.named_modules() if has_hooks(module)}


def hooks_made() -> int:
    """Changes whenever anybody registers a hook."""
    return RemovableHandle.next_id


class Site(NamedTuple):
    """A hooked module."""

    path: str  # in the copy
    copy: nn.Module
    original: nn.Module  # which a hook gets, since it may look its module up or leave something on it
    state: dict[str, Any]  # the original's own attributes, so its hooks may come and go


def detach(copy: nn.Module) -> list[Site]:
    """Take the caller's hooks off the modules of `copy`. Returns where they were."""
    with at_rest():
        hooked = [(path, part) for path, part in copy.named_modules() if has_hooks(part)]
        originals = [next(original_of(part).modules()) for _, part in hooked]  # the drop-in's model is a proxy
        sites = [Site(path, part, own, vars(own)) for (path, part), own in zip(hooked, originals, strict=True)]
    for site in sites:
        site.copy._forward_pre_hooks.clear()
        site.copy._forward_hooks.clear()
    return sites


def copy_without_hooks(model: Any, attention: str | None = None) -> Any:
    """A `shallow_copy` for a trial, which the caller's hooks must not see."""
    copy = shallow_copy(model, attention)
    detach(copy)
    return copy


def by_token(copy: nn.Module, sites: Sequence[Site], trial: Callable[[int, int], None]) -> bool:
    """Whether all the tensors at `sites` are [batch, length, ...], by a `trial` of `copy` on such a batch."""
    shapes: dict[str, list[torch.Size]] = {}

    def note(path: str, _: nn.Module, *given: Any) -> None:
        shapes.setdefault(path, []).extend(leaf.shape for leaf in tree_leaves(given) if isinstance(leaf, Tensor))

    with ExitStack() as handles:
        for site in sites:
            part = copy.get_submodule(site.path)
            handles.enter_context(part.register_forward_hook(partial(note, site.path), with_kwargs=True))
        trial(*_TRIAL)
    fits = (shape[:2] == _TRIAL and _TRIAL[1] not in shape[2:] for own in shapes.values() for shape in own)
    return len(shapes) == len(sites) and all(fits)


class Hooks:
    """Of one model."""

    def __init__(self) -> None:
        self.seconds = 0.0  # that the host has spent in them
        self.real: _Real = None
        self.settings = set[str]()  # the attributes that the modules' methods read
        self._change_settings = False  # whether a pre-hook ever has; a graph would go on with the old values

    @contextmanager
    def showing(self, batch: int, length: int) -> Iterator[None]:
        """Whatever lies beyond so many rows and positions is padding."""
        self.real = slice(batch), slice(length)
        try:
            yield
        finally:
            self.real = None

    def attach(self, copy: nn.Module, sites: Sequence[Site], may_pad: bool) -> None:
        """Let the modules that now stand at `sites` run their hooks. With `may_pad`, `by_token` holds for them."""
        for site in sites:
            part: Any = copy.get_submodule(site.path)
            before, after = kinds(site.state)
            if before:
                part.register_forward_pre_hook(partial(self._before, site, may_pad), with_kwargs=True)
            if after:
                part.register_forward_hook(partial(self._after, site, may_pad), with_kwargs=True)
                if hasattr(part, "overwrites_input"):
                    part.overwrites_input = False

    def _before(self, site: Site, may_pad: bool, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        """An edit in place also reaches whoever else holds the tensor, and a returned one only this module."""
        misfits: dict[int, Any] = {}

        def run(given: tuple[tuple, dict], passed: tuple[tuple, dict]) -> bool:
            real, with_kwargs = self.real if may_pad else None, site.state["_forward_pre_hooks_with_kwargs"]
            shown = [_Copies(tree, real) for tree in given[: 2 if with_kwargs else 1]]
            trees = [copies.tree for copies in shown]
            for key, hook in list(site.state["_forward_pre_hooks"].items()):
                if key in with_kwargs:
                    trees = list(self.timed(hook, site.original, *trees) or trees)
                elif (result := self.timed(hook, site.original, trees[0])) is not None:
                    trees[0] = result if isinstance(result, tuple) else (result,)
            for copies in shown:
                copies.write_back()
            for index, tree in enumerate(trees):
                if not _written(tree, passed[index], real):
                    misfits[index] = _padded_like(tree, passed[index], real)
            self._change_settings |= not self.settings.isdisjoint(refresh(site.copy))
            return not (misfits or self._change_settings)

        given = args, _without_ours(kwargs)
        passed = tree_map_only(Tensor, torch.clone, given)
        between_graphs(run, given, passed)
        ours = {name: value for name, value in kwargs.items() if name == _OURS}
        return misfits.get(0, passed[0]), misfits.get(1, passed[1]) | ours

    def _after(self, site: Site, may_pad: bool, _: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
        def run(given: tuple[tuple, dict], output: Any) -> Any:
            real, with_kwargs = self.real if may_pad else None, site.state["_forward_hooks_with_kwargs"]
            shown = [_Copies(tree, real).tree for tree in given[: 2 if with_kwargs else 1]]
            output = _Copies(output, real).tree
            for key, hook in list(site.state["_forward_hooks"].items()):
                result = self.timed(hook, site.original, *shown[: 2 if key in with_kwargs else 1], output)
                output = output if result is None else result
            return output

        # A module may pass on its input, or a view of it, which must stay as it is.
        given = args, _without_ours(kwargs)
        inputs = {_memory(leaf) for leaf in tree_leaves(given) if isinstance(leaf, Tensor)}
        output = tree_map_only(Tensor, lambda x: x.clone() if _memory(x) in inputs else x, output)
        return self.replacing(output, run, given, may_pad)

    def replacing(self, output: Any, run: Callable[[Any, Any], Any], given: Any, may_pad: bool) -> Any:
        """`run(given, output)`, between two graphs. It is written into the tensors of `output`, if it fits them."""
        misfit = []

        def interlude(given: Any, output: Any) -> bool:
            real, result = self.real if may_pad else None, run(given, output)
            if not _written(result, output, real):
                misfit.append(_padded_like(result, output, real))
            return not misfit

        between_graphs(interlude, given, output)
        return misfit[0] if misfit else output

    def timed(self, function: Callable, *given: Any) -> Any:
        earlier, start = self.seconds, time.perf_counter()
        try:
            return function(*given)
        finally:
            self.seconds = earlier + time.perf_counter() - start  # it may have run hooks itself


class CustomLayer(nn.Module):
    """Stands in for the copy `layer`, which `call` runs. Fusion does not see that, and trials pass it by."""

    def __init__(self, layer: nn.Module, call: Callable, hooks: Hooks) -> None:
        super().__init__()
        vars(self)["layer"] = layer
        self._call, self._hooks = partial(call), hooks  # not as a child, if it is the layer itself

    def forward(self, hidden_states: Tensor, *args: Any, paged: Any, **kwargs: Any) -> Any:
        if not isinstance(paged, ForwardContext):
            return hidden_states
        earlier = paged.calls

        def run(given: tuple[tuple, dict], output: Tensor) -> Any:
            real, paged.calls = self._hooks.real, earlier
            positional, named = _Copies(given, real).tree
            output = _cut(output, real)
            with suppress(Written):  # in a replay, nobody would catch it
                output = self._hooks.timed(partial(self._call, *positional, **named, paged=paged))
            if (calls := paged.calls - earlier) != 1:
                raise unsupported(f"a patched {type(self.layer).__name__} called its paged attention {calls} times")
            return output

        output = self._hooks.replacing(hidden_states, run, ((hidden_states, *args), kwargs), may_pad=True)
        paged.calls = earlier + 1
        paged.end_if_written()
        return output


class _Copies:
    """Of the real part of each tensor among a module's arguments or output."""

    def __init__(self, tree: Any, real: _Real) -> None:
        self._places, structure = _places(tree, real)
        self._copies = [place.clone() if isinstance(place, Tensor) else place for place in self._places]
        self.tree = tree_unflatten(self._copies, structure)

    def write_back(self) -> None:
        for place, copy in zip(self._places, self._copies, strict=True):
            if isinstance(place, Tensor) and _can_be_written(place):
                place.copy_(copy)


def _places(tree: Any, real: _Real) -> tuple[list[Any], Any]:
    """The real part of each of its leaves, and its structure."""
    leaves, structure = tree_flatten(tree)
    return [_cut(leaf, real) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure


def _written(tree: Any, target: Any, real: _Real) -> bool:
    """Write `tree` into the tensors of `target`, and return whether it fitted."""
    (leaves, structure), (places, wanted) = tree_flatten(tree), _places(target, real)
    if fits := structure == wanted and all(map(_fits, leaves, places)):
        for place, leaf in zip(places, leaves, strict=True):
            if isinstance(place, Tensor):
                place.copy_(leaf)
    return fits


def _padded_like(tree: Any, target: Any, real: _Real) -> Any:
    """A copy of `tree` that can stand in for `target`."""

    def padded(tensor: Tensor) -> Tensor:
        for leaf in tree_leaves(target):
            if real and isinstance(leaf, Tensor) and leaf.ndim > 1 and _cut(leaf, real).shape[:2] == tensor.shape[:2]:
                whole = tensor.new_zeros((*leaf.shape[:2], *tensor.shape[2:]))
                whole[real] = tensor
                return whole
        return tensor.clone(memory_format=torch.contiguous_format)

    return tree_map_only(Tensor, padded, tree)


def _cut(tensor: Tensor, real: _Real) -> Tensor:
    return tensor[real] if real and tensor.ndim > 1 else tensor


def _fits(value: Any, place: Any) -> bool:
    if isinstance(value, Tensor) and isinstance(place, Tensor):
        return value.shape == place.shape and value.dtype == place.dtype and _can_be_written(place)
    return value is place


def _can_be_written(tensor: Tensor) -> bool:
    """An expanded tensor cannot."""
    return all(stride or size < 2 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _without_ours(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != _OURS}
