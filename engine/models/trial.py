"""The trial by which a model earns the paged path: there, a few tokens must get the logits of its own forward pass.

Two paths that fork and one at the context's end are shuffled into one pass. Among them lie tokens that are NaN, which
show any way from token to token besides the pools, however small its weights. So few tokens reach no real window, and
`architectures/masks.py` therefore reads those from the mask.

The arithmetic is float32 wherever it can be, since the rounding of half precision would hide many faults.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from decodelab.engine.architectures import whisper
from decodelab.engine.architectures.positions import takes
from decodelab.engine.base.modes import running_on
from decodelab.engine.base.staging import stacked, upload
from decodelab.engine.base.widening import Widened
from decodelab.engine.kv.pool import empty_states
from decodelab.engine.kv.spec import SOURCE
from decodelab.engine.models import support
from decodelab.engine.models.attention import Pools, StateView, View
from decodelab.engine.models.hidden_states import embedding_module
from decodelab.engine.models.hooks import copy_without_hooks
from decodelab.engine.models.seq2seq import source_arguments, trial_source
from decodelab.engine.models.shallow_copy import caller
from decodelab.kernels.layout import Layout
from decodelab.kernels.state_layout import step_layout

T = TypeVar("T")

_LENGTH = 8  # of a path
_STEPS = 3  # of a path that goes token by token
_SOURCES = 6, 5  # their lengths, close enough to be encoded together
_LATEST = 2**20  # position; some models make a tensor as long as all that came before
_ATTEMPTS = 4  # rounding may send a token to another expert, but a fault shows on any tokens
_LEAST_TOLERANCE = 2e-4  # as a share of the spread of a token's logits
_MARGIN = 4  # times what rounding explains
_MOST_GAIN = 2500  # of a rounding error; more is a token that went to another expert, which must excuse no fault
_MOST_VERDICTS = 1024


class VerdictCache(dict[Hashable, T]):
    """What one kind of trial has found, by the models' architectures."""

    def keep(self, architecture: Hashable, verdict: T) -> None:
        """Only that of a `telling` trial also holds for other weights."""
        if len(self) >= _MOST_VERDICTS:
            self.clear()
        self[architecture] = verdict


class Path(NamedTuple):
    """Tokens that see only each other and their source."""

    tokens: np.ndarray
    start: int = 0  # the position of the first
    source: int = 0  # which of the sample's


class Sample(NamedTuple):
    groups: list[list[Path]]  # each is one batch of the model's own
    sources: list[np.ndarray]
    stepwise: bool = False  # whether the model's own passes have one token each


class Trial:
    """Of one model, whose hooks take no part.

    The `callers_code` in a model is promised whole prompts and rows of one token, so it is tried token by token. It may
    match either its own passes with HF's cache, as code that steers the last position does, or its pass over the whole
    path, as code that does not serve that cache does.

    An `opaque` model has quantised weights or kernels of its own. It is tried in its own precision and without NaN,
    which such a kernel may take for a whole pass's scale, or turn into an index.
    """

    def __init__(self, model: Any, pools: Pools, callers_code: Sequence[object], opaque: bool) -> None:
        self.model = copy_without_hooks(model, "eager")
        self.telling = False  # whether the weights have made a token's logits depend on the tokens before it
        self._pools, self._callers_code, self._opaque = pools, callers_code, opaque
        self._widened = model.dtype != torch.float32 and not (callers_code or opaque)
        self._expected: dict[int, Tensor] = {}  # by attempt

    def fault(self, rows: Any, packed: bool) -> str | None:
        """What is wrong with `rows`, a paged copy of `self.model`. Tokens come `packed` in a row, or as rows."""
        try:
            with running_on(self.model.device):
                return self._fault(rows, packed)
        except RuntimeError:  # there is no room for a weight in float32, or the device has no such kernel
            if not self._widened:
                raise
        self._widened, self._expected = False, {}
        return self.fault(rows, packed)

    def _fault(self, rows: Any, packed: bool) -> str | None:
        for attempt in range(_ATTEMPTS):
            sample = self._sample(attempt)
            if attempt not in self._expected:
                self._expected[attempt] = self._own(sample)
            expected, found = self._expected[attempt], self._paged(rows, sample, packed)
            widths = support.vocab_size(self.model.config), self.model.config.num_labels  # a reward model gives labels
            if found.shape != expected.shape or found.shape[1] not in widths:
                return f"its logits have the shape {list(found.shape)}, which its config does not explain"
            tolerance, errors = max(_LEAST_TOLERANCE, _MARGIN * self._rounding), relative_errors(found, expected)
            if errors.max() > tolerance:
                tolerance += _MARGIN * self._magnified(sample, expected)
            if errors.max() <= tolerance:
                ends = expected.split([len(path.tokens) for group in sample.groups for path in group])[:2]
                self.telling = bool(relative_errors(ends[0][-1:], ends[1][-1:]) > _MARGIN * tolerance)
                return None
        positions = [path.start + i for group in sample.groups for path in group for i in range(len(path.tokens))]
        first = min(position for position, wrong in zip(positions, errors > tolerance, strict=True) if wrong)
        if errors.isinf().any():
            return (
                "its tokens reach each other outside paged attention, as through a recurrent layer of an unknown kind"
            )
        return (
            f"in a trial its paged logits were up to {float(errors.max()):.2%} off those of its own forward pass, "
            f"from position {first} on"
        )

    def _magnified(self, sample: Sample, expected: Tensor) -> float:
        """What the model makes of its rounding. The caller's code may also add noise."""
        error = float(relative_errors(self._own(sample, nudged=True), expected).nan_to_num(0, 0).max())
        return error if self._callers_code else min(error, _MOST_GAIN * self._rounding)

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32 if self._widened else self.model.dtype

    @property
    def _rounding(self) -> float:
        return rounding(self.model.device, self._dtype, self._opaque)

    def _sample(self, seed: int) -> Sample:
        """The first two paths differ only in the token before their last."""
        config, random = self.model.config, np.random.default_rng(seed)
        limit = support.context(config, paged=True).tokens
        length, ids = min(_STEPS if self._callers_code else _LENGTH, limit), ordinary_ids(config)
        first, other = (random.choice(ids, length, replace=len(ids) < length) for _ in range(2))
        fork, at = first.copy(), max(0, length - 2)
        fork[at] = ids[(np.searchsorted(ids, first[at]) + 1) % len(ids)]
        sources = [random.choice(ids, min(size, limit)) for size in _SOURCES if config.is_encoder_decoder]
        if self._callers_code:
            return Sample([[Path(first)], [Path(fork)]], sources[:1], stepwise=seed % 2 == 0)
        last = Path(other, source=1) if sources else Path(other, self._late_start(limit, length))
        return Sample([[Path(first), Path(fork)], [last]], sources)

    def _late_start(self, limit: int, length: int) -> int:
        """Near the context's end, if the config states one, and across the border of two chunks."""
        if limit == support.UNLIMITED or any(pool.index_dim for pool in self._pools.shapes):
            return 0  # an indexer finds each key at its position in the cache
        start = max(0, min(limit, _LATEST) - 2 * length)
        for pool in sorted(self._pools.shapes, key=lambda pool: not pool.chunked):  # a window may be a misread chunk
            if isinstance(pool.window, int) and start > pool.window > length // 2:
                return start // pool.window * pool.window - length // 2
        return start

    def _own(self, sample: Sample, nudged: bool = False) -> Tensor:
        """[the tokens of all paths, vocab]. A `nudged` pass has its embeddings changed as by rounding."""

        def nudge(embedded: Tensor) -> Tensor:
            signs = torch.arange(embedded.numel(), device=embedded.device).float().square().sin().sign()
            return embedded * (1 + self._rounding * signs.view_as(embedded)).to(embedded.dtype)

        with self._arithmetic(), _embeddings_changed(self.model, nudge) if nudged else nullcontext():
            return torch.cat([self._own_batch(group, sample).flatten(0, 1) for group in sample.groups]).float()

    def _own_batch(self, paths: Sequence[Path], sample: Sample) -> Tensor:
        model, start, sources = self.model, paths[0].start, sample.sources
        tokens = torch.tensor(np.stack([path.tokens for path in paths]), device=model.device)
        name, given = "input_ids", dict[str, Any](return_dict=True, use_cache=bool(start or sample.stepwise))
        if sources:
            name = "decoder_input_ids"
            given |= source_arguments(self._source(np.stack([sources[path.source] for path in paths])))
        cache = "cache" if any(takes(part, "cache") for part in (model, model.base_model)) else "past_key_values"
        if start:
            given[cache] = _LateCache(start, config=model.config)
            if takes(model, "position_ids"):
                given["position_ids"] = start + torch.arange(tokens.shape[1], device=model.device)[None]
        logits = []
        for piece in tokens.split(1, 1) if sample.stepwise else [tokens]:
            output = caller(model, self._callers_code)(**given, **{name: piece})
            given[cache] = getattr(output, cache, None)
            logits.append(output.logits)
        return torch.cat(logits, 1)

    def _source(self, ids: np.ndarray) -> Tensor:
        source = trial_source(self.model, torch.tensor(ids, device=self.model.device))
        return source.to(self._dtype) if source.is_floating_point() else source

    def _paged(self, rows: Any, sample: Sample, packed: bool) -> Tensor:
        """As `_own`, from the copy `rows`."""
        paths, device = [path for group in sample.groups for path in group], self.model.device
        tree = _tree(paths, in_order=bool(self._callers_code))
        plan = upload(tree._asdict(), device)
        entries = [
            torch.zeros(
                (s.layers, 2, 1 + len(tree.tokens) + sum(_SOURCES), s.kv_heads, s.dim), dtype=self._dtype, device=device
            )
            for s in self._pools.shapes
        ]
        index_keys = [
            own.new_zeros((len(own), own.shape[2], s.index_dim))
            for own, s in zip(entries, self._pools.shapes, strict=True)
        ]
        source_slots = np.split(1 + np.arange(sum(map(len, sample.sources))), [len(one) for one in sample.sources[:-1]])
        blocks = torch.tensor(stacked(source_slots, max(_SOURCES)), device=device)
        source_lengths = torch.tensor(list(map(len, source_slots)), device=device)
        # A state is large, and one pass over all the tokens needs none but the empty one.
        states = empty_states(self._pools.states, 1 + len(tree.tokens) * bool(self._callers_code), self._dtype, device)

        def run(part: slice, keep: Tensor | None) -> Tensor:
            tokens, positions, source, tails = (plan[name][part] for name in ("tokens", "positions", "source", "tails"))
            each, length = torch.arange(len(tokens), device=device), (tails > 0).sum(1)
            slot, tiles = plan["slot"][part], torch.stack([each, torch.ones_like(each), source], 1)
            views = []
            for shape, *tensors in zip(self._pools.shapes, entries, index_keys, strict=True):
                if shape.window == SOURCE:
                    layout = Layout(slot, source_lengths[source], tiles, 1, blocks, 1)
                else:
                    layout = Layout(slot, torch.zeros_like(slot), tiles, 1, blocks, 1, tails, length, shape.window)
                views.append(View(tensors[0], tensors[1], layout))
            steps = step_layout(plan["parent"][part], slot, 1 + len(tree.tokens))
            view = StateView(states, steps if self._callers_code else steps._replace(target=torch.zeros_like(slot)))
            tokens, positions = (x[None] if packed else x[:, None] for x in (tokens, positions))
            return rows(tokens, positions, keep, rows.context(views, view, positions), None).flatten(0, 1).float()

        def poison(embedded: Tensor) -> Tensor:
            return embedded.masked_fill(plan["poisoned"].view(*embedded.shape[:-1], 1).bool(), torch.nan)

        with self._arithmetic():
            if whisper.hears(self.model.config):
                for ids, slots in zip(sample.sources, source_slots, strict=True):
                    rows.seq2seq.store(self._source(ids), slots, entries[-1])
            elif sample.sources:
                rows.seq2seq.encode(sample.sources, source_slots, entries[-1], 0 if self._callers_code else 2**10)
            if self._callers_code:
                return torch.cat([run(slice(i, i + 1), None) for i in range(len(tree.tokens))])[plan["places"]]
            with nullcontext() if self._opaque else _embeddings_changed(rows.module, poison):
                return run(slice(None), plan["places"]) if packed else run(slice(None), None)[plan["places"]]

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._widened:
                stack.callback(torch.cuda.empty_cache)  # pools are sized by the memory that is free
                stack.enter_context(Widened())
            yield


class _Tree(NamedTuple):
    """The distinct tokens of some paths, in the order in which they are computed."""

    tokens: np.ndarray
    positions: np.ndarray
    source: np.ndarray
    slot: np.ndarray
    parent: np.ndarray  # the slot of the token before it, or SCRATCH
    tails: np.ndarray  # [tokens, longest]: the slots of each one's path, up to its own
    poisoned: np.ndarray
    places: np.ndarray  # for the tokens of all the paths, where each is among these


def _tree(paths: Sequence[Path], in_order: bool) -> _Tree:
    """Unless `in_order`, the tokens are shuffled, and the first, the middle and the last are poisoned ones."""

    def lineage(node: tuple[int, int, tuple[int, ...]]) -> list[tuple[int, int, tuple[int, ...]]]:
        return [(*node[:2], node[2][: i + 1]) for i in range(len(node[2]))]

    wanted = [node for path in paths for node in lineage((path.source, path.start, tuple(path.tokens.tolist())))]
    nodes = list(dict.fromkeys(wanted))
    poisoned = (0, 0, wanted[0][2])
    if not in_order:
        nodes = [nodes[i] for i in np.random.default_rng(0).permutation(len(nodes))]
    extra = [] if in_order else [0, len(nodes) // 2, len(nodes) + 2]
    for place in extra:
        nodes.insert(place, poisoned)
    places = {node: place for place, node in enumerate(nodes) if place not in extra}
    tails = [[place] if place in extra else [places[one] for one in lineage(node)] for place, node in enumerate(nodes)]
    return _Tree(
        tokens=np.array([tokens[-1] for _, _, tokens in nodes]),
        positions=np.array([start + len(tokens) - 1 for _, start, tokens in nodes]),
        source=np.array([source for source, _, _ in nodes]),
        slot=1 + np.arange(len(nodes)),
        parent=np.array([1 + tail[-2] if tail[1:] else 0 for tail in tails]),
        tails=stacked([1 + np.array(tail) for tail in tails], _LENGTH),
        poisoned=np.isin(np.arange(len(nodes)), extra),
        places=np.array([places[node] for node in wanted]),
    )


class _LateCache(DynamicCache):
    """Counts `start` tokens as seen, and has the keys of none. A model may take its positions from that count."""

    def __init__(self, start: int, config: Any) -> None:
        super().__init__(config=config)
        self._start = start

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._start

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, self._start


def rounding(device: torch.device, dtype: torch.dtype, opaque: bool) -> float:
    """The relative error of one operation."""
    matmul = getattr(torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn, "matmul", None)
    coarse = opaque or getattr(matmul, "fp32_precision", None) in ("tf32", "bf16")
    return max(1e-6, torch.finfo(torch.bfloat16 if coarse else dtype).eps)


def ordinary_ids(config: Any) -> np.ndarray:
    """Up to a thousand, sorted. A model may take a special one for padding or for an image."""
    settings = [item for one in (config, config.get_text_config()) for item in vars(one).items()]
    special = [value for name, value in settings if name.endswith(("token_id", "token_index")) and type(value) is int]
    ids = np.arange(min(1000, support.vocab_size(config), config.get_text_config().vocab_size))
    ordinary = np.setdiff1d(ids, special)
    return ordinary if len(ordinary) > 1 else ids


@contextmanager
def _embeddings_changed(module: Any, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Those of the decoder's tokens, in the copy `module`."""
    with embedding_module(module).register_forward_hook(lambda _, __, output: change(output)):
        yield


def relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    """For each token, as a share of the spread of its logits. It is infinite for a NaN that the model does not give."""
    finite = expected.isfinite()
    expected, difference = expected.where(finite, 0), (found - expected).where(finite, 0)
    own = (expected - expected.mean(1, keepdim=True)).norm(dim=1) + 1e-2 * expected.norm(dim=1)
    spread = own.maximum((expected - expected.mean(0)).norm(dim=1).mean())  # one or two labels have none of their own
    return (difference.norm(dim=1) / spread.clamp(min=1e-20)).nan_to_num(torch.inf, torch.inf).cpu()
