"""The engine's own view of the caller's model: the same classes and weights, with paged attention or with none."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor

from decodelab.engine.architectures.recurrent import Unserved
from decodelab.engine.base.errors import raised
from decodelab.engine.base.graphs import between_graphs
from decodelab.engine.base.modes import running_on
from decodelab.engine.fusion import quantised
from decodelab.engine.fusion.projection import FusionContext
from decodelab.engine.kv.spec import SOURCE, KVSpec, StateSpec
from decodelab.engine.models import fingerprint, support
from decodelab.engine.models.attention import Pools, Probe, StateView, View, Written
from decodelab.engine.models.hidden_states import decoder_layers, tapped, watched, width
from decodelab.engine.models.hooks import Hooks, detach, hooked_modules, hooks_made
from decodelab.engine.models.patches import Code
from decodelab.engine.models.row_model import Paging, RowModel
from decodelab.engine.models.seq2seq import source_arguments
from decodelab.engine.models.shallow_copy import at_rest, caller, refresh, shallow_copy
from decodelab.engine.models.trial import Trial, VerdictCache
from decodelab.engine.results.model_size import ModelSize
from decodelab.kernels import backend
from decodelab.kernels.backend import Backend
from decodelab.kernels.linear import Packed, packs
from decodelab.kernels.sizes import power_of_two

_PACKED_BYTES = 2**32  # a larger model is not held twice, even on a CPU
_SHOWN_ROWS = 1024  # in a pass that the caller's code sees, since each has its logits computed
_TOKENWISE = ("peft.", "bitsandbytes.", "torchao.")  # their modules treat every token alike, so prompts may be packed
_WINDOW_CHUNK = 2**30  # a convolution alone needs no chunks
_verdicts = VerdictCache[str | None]()  # of the trials that were passed, as `PagedModel._try` returns them


class Model:
    """What the engine knows of a model, and how to run it with no cache."""

    def __init__(self, model: Any, paged: bool) -> None:
        support.check_runnable(model)
        self.name: str = model.__class__.__name__
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.has_encoder: bool = model.config.is_encoder_decoder
        self.vocab = support.vocab_size(model.config)
        self.input_vocab: int = model.config.get_text_config().vocab_size if self.has_encoder else self.vocab
        self.context = support.context(model.config, paged)
        self.backend: Backend = backend.TORCH
        self.shapes: list[KVSpec] = []  # of its pools of keys
        self.states: list[StateSpec] = []  # of its recurrent layers
        self.fused = False  # whether those of its modules that have no custom code may be replaced
        self.capturable = False  # whether its passes may be padded and run from CUDA graphs
        self.sees_shapes = False  # whether the caller's code runs in its paged passes, and must see each prompt whole
        self.hashable = False  # whether its keys depend only on its tokens and its fingerprint, so that they are shared
        self.hooks = Hooks()
        self.slow_paths: list[str] = []  # what keeps any part of it out of graphs or fused layers
        self._model, self._hooks_made, self._changed_in_a_call = model, hooks_made(), False
        self._read_code()
        self._dynamic_rope = support.rope_settings(model.config.get_text_config()).get("rope_type") == "dynamic"

    @functools.cached_property
    def size(self) -> ModelSize:
        return ModelSize.of(self._model)

    @property
    def user_seconds(self) -> float:
        """The host's time in the caller's hooks so far."""
        return self.hooks.seconds

    @property
    def may_have_new_hooks(self) -> bool:
        """A hook may register another, in a call that runs no other code of its caller's."""
        return self.sees_shapes and self._hooks_made != hooks_made()

    @property
    def plain(self) -> Any:
        """The copy that has the model's own attention."""
        return self._plain

    @property
    def module(self) -> Any:
        """The copy that runs the engine's passes."""
        return self._plain

    def caller(self, module: Any) -> Any:
        """What runs a `module` of any copy."""
        return caller(module, self._code.patches)

    @property
    def has_hooks(self) -> bool:
        return bool(self._hooked)

    def callers_code(self) -> list[fingerprint.Custom]:
        """Its patches and custom modules, which need not treat all tokens alike."""
        return fingerprint.custom_code(self._model, self._code, _TOKENWISE)

    def is_opaque(self) -> bool:
        """Whether it has quantised weights or kernels of its own."""
        libraries = len(fingerprint.custom_code(self._model, self._code)) > len(self.callers_code())
        by_hand = any(map(quantised.is_quantised_linear, self._model.modules()))
        return libraries or by_hand or getattr(self._model, "is_quantized", False)

    def architecture(self) -> Hashable:
        """What a trial's verdict depends on."""
        return fingerprint.architecture(self._model, self._code, with_settings=not self.callers_code())

    def chunk(self, size: int) -> int:
        """How many known tokens to compute in one pass, if the engine's chunks have that `size`."""
        return min(size, _SHOWN_ROWS) if self.sees_shapes else size

    def alone(self, source: Tensor, tokens: Tensor, hidden: Tensor | None = None) -> Tensor:
        """[vocab]: the logits after `tokens`, by a plain pass over all of them. `hidden` is as in `tapped`.

        A decoder alone may be given `tokens` [prompts, length], for the hidden states of them all. `source` is token
        ids, or the encoder's output [length, hidden].
        """
        # A dynamic rotary embedding would keep the frequencies of the longest row that it has seen.
        module = shallow_copy(self._plain) if self._dynamic_rope else self._plain
        last = {"logits_to_keep": 1} if module._supports_logits_to_keep() else {}
        inputs = {"input_ids": (tokens := torch.atleast_2d(tokens))}
        if self.has_encoder:
            inputs = source_arguments(source[None]) | {"decoder_input_ids": tokens}
        mask = tokens.new_ones((1, len(source)) if self.has_encoder else tokens.shape)
        with tapped(module, hidden):
            forward = caller(module, self._code.patches)
            return forward(**inputs, **last, attention_mask=mask, use_cache=False, return_dict=True).logits[0, -1]

    def empty_hidden(self, tokens: int) -> Tensor:
        shape = tokens, len(decoder_layers(self._plain)) + 1, width(self._plain)
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def head(self, hidden: Tensor) -> Tensor:
        return caller(self._plain.get_output_embeddings(), self._code.patches)(hidden.to(self.dtype))

    def follows(self, model: Any) -> bool:
        """Whether this is still a true view of `model`."""
        return False

    def catch_up(self) -> bool:
        """Within a call, take up a new hook, or a patch that has been made or undone. Returns whether there was one."""
        self._refresh()
        if self._code.unchanged() and not self._has_new_hooks():
            return False
        self._read_code()
        return True

    def _refresh(self) -> None:
        """Let custom code read the attributes that have been set on the caller's modules."""
        refresh(*self._plain.modules())

    def _has_new_hooks(self) -> bool:
        """Where the copies would not run them."""
        latest, self._hooks_made = self._hooks_made, hooks_made()
        return latest != self._hooks_made and not hooked_modules(self._model).items() <= self._hooked.items()

    def _read_code(self) -> None:
        with at_rest():
            self._code, self._plain = Code(self._model), shallow_copy(self._model)
            self._hooked, self.hooks.settings = hooked_modules(self._model), self._code.attributes
            self.hooks.attach(self._plain, detach(self._plain), may_pad=False)
        if self._code.cache_patches:
            raise ValueError(
                f"unsupported model: {self._code.cache_patches[0]} is patched, and the engine does not keep its keys "
                "as HF does. Patch the layers that compute the keys and values instead"
            )


def _worth_packing(model: Any) -> bool:
    size = sum(weight.nbytes for weight in model.parameters())
    return size <= min(_PACKED_BYTES, psutil.virtual_memory().total / 4) and any(map(packs, model.parameters()))


class PagedModel(Model):
    may_pack = True  # its weights, on a CPU

    def __init__(self, model: Any) -> None:
        support.check_paged(model.config)
        super().__init__(model, paged=True)
        self._pools = self._probe(model)
        self.shapes, self.states = self._pools.shapes, self._pools.states
        self._fusion_fault = self._try(model)
        self.context = support.context_with([shape.window for shape in self.shapes], model.config)
        if not any(shape.index_dim for shape in self.shapes):
            self.backend = backend.choose(self.device)
        chunks = (self.backend.chunk_size(self.dtype, *spec.shape[1:]) for spec in self.states if spec.is_matrix)
        self.scan_chunk = min(chunks, default=_WINDOW_CHUNK)
        self._build()
        self.fingerprint = fingerprint.Fingerprint(model, self.backend)

    def _build(self) -> None:
        """Make the copy that runs the passes, as fast as the model's present code allows."""
        model, custom = self._model, fingerprint.custom_code(self._model, self._code)
        layers = self._layers_with(custom)
        self.fused = (not custom or bool(layers)) and not self._fusion_fault
        layers = layers if self.fused else []
        mixes_tokens = any(map(quantised.looks_for_outliers, model.modules()))
        self.hashable = not (custom or self._hooked or self._changed_in_a_call or mixes_tokens)
        callers_code = custom and self.callers_code()
        self.sees_shapes |= bool(self._hooked or callers_code or mixes_tokens)
        self.packed_weights: Packed | None = {} if self.fused and self.may_pack and _worth_packing(model) else None
        fusion = FusionContext(self.backend, self.packed_weights) if self.fused else None
        self._row_model = RowModel(model, callers_code, Paging(self.backend, self._pools), fusion, self.hooks, layers)
        self.seq2seq = self._row_model.seq2seq
        self.capturable = self.backend.static and self.fused and self._row_model.may_pad and not mixes_tokens
        self._structure = fingerprint.structure(model, self._code)

        found = []
        if custom:
            cost = "its layer runs unfused between graphs" if layers else "no fused layers or graphs"
            found.append(f"{custom[0].name}{f' and {len(custom) - 1} more' if custom[1:] else ''}: {cost}")
        elif self._fusion_fault:
            found.append(f"no fused layers or graphs: {self._fusion_fault}")
        if self._hooked:
            first, others = next(iter(self._hooked)) or self.name, len(self._hooked) - 1
            cost = "run between graphs" if self._row_model.may_pad else "no graphs"
            found.append(f"hooks on {first}{f' and {others} more' if others else ''}: {cost}")
        if mixes_tokens:
            found.append("8-bit layers that look for outliers (llm_int8_threshold > 0): no graphs or prefix cache")
        found += self._row_model.left_slow
        if self.seq2seq and self.fused:
            found += self.seq2seq.left_slow()
        self.slow_paths += [phrase for phrase in found if phrase not in self.slow_paths]

    def _layers_with(self, custom: Sequence[fingerprint.Custom]) -> list[int]:
        """The decoder's layers that hold all of `custom`. Empty if it lies elsewhere too, or in every layer."""
        if not custom or self.has_encoder or self.states:
            return []
        layers = decoder_layers(self._model)
        homes = {id(part): index for index, layer in enumerate(layers) for part in layer.modules()}
        found = {homes.get(id(one.module), -1) for one in custom}
        shared = len(homes) < sum(len(list(layer.modules())) for layer in layers)
        return [] if -1 in found or shared or len(found) == len(layers) else sorted(found)

    def follows(self, model: Any) -> bool:
        with at_rest():
            same = self._code.unchanged() and self._structure == fingerprint.structure(model, self._code)
        self._refresh()
        return same and not self._changed_in_a_call

    def catch_up(self) -> bool:
        if changed := super().catch_up():
            if self._probe(self._model) != self._pools:
                raise ValueError(f"a patch in the middle of a call has changed what {self.name} keeps in its cache")
            self._changed_in_a_call = True  # the cache now holds the keys of two models
            self._build()
        return changed

    def _refresh(self) -> None:
        for copy in self._row_model.unfused:
            refresh(*copy.modules())
        if self._row_model.unfused:
            super()._refresh()

    def head(self, hidden: Tensor) -> Tensor:
        """A strategy may call this from its graph, which must not hold the caller's code."""
        plain = super().head
        if not self.sees_shapes:
            return plain(hidden)
        logits = hidden.new_empty((*hidden.shape[:-1], self.vocab), dtype=self.dtype)

        def run(hidden: Tensor, logits: Tensor) -> bool:
            logits.view(-1, 1, self.vocab).copy_(plain(hidden.reshape(-1, 1, hidden.shape[-1])))
            return True

        between_graphs(run, hidden, logits)
        return logits

    @property
    def module(self) -> Any:
        return self._row_model.module

    def settings(self) -> dict[str, list[float]]:
        return fingerprint.settings(self._model, self._code)

    def tile_size(self, rows: int, prefill: bool) -> int:
        sizes = (self.backend.tile_size(rows, s.heads // s.kv_heads, s.dim, self.dtype, prefill) for s in self.shapes)
        return min(sizes, default=power_of_two(rows))

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        views: Sequence[View],
        states: StateView | None,
        keep: Tensor | None,
        hidden: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Run `tokens` [tokens]. Returns the logits [n, vocab] at `keep` [n], or all of them.

        All of them may be left in `out`, which saves a copy. The caller's code sees each token as a row of its own.
        """
        if self.sees_shapes:  # one hook may count on the next, so the pass runs to its end
            context = self._row_model.context(views, states, positions, out)
            logits = self._row_model(tokens[:, None], positions[:, None], None, context, hidden)[:, 0]
            return logits if keep is None else logits[keep]
        try:
            only_writes = keep is not None and not len(keep)
            context = self._row_model.context(views, states, positions, out, only_writes)
            return self._row_model(tokens[None], positions[None], keep, context, hidden)[0]
        except Written:
            return tokens.new_empty((0, self.vocab), dtype=self.dtype)

    def prompts(
        self,
        tokens: Tensor,
        positions: Tensor,
        views: Sequence[View],
        states: StateView | None,
        last: Tensor,
        hidden: Tensor | None,
    ) -> Tensor:
        """Run `tokens` [batch, length] in that shape. Returns the logits [batch, vocab] at the position `last` [1]."""
        context = self._row_model.context(views, states, positions)
        return self._row_model(tokens, positions, last, context, hidden, last)[:, 0]

    def _probe(self, model: Any) -> Pools:
        if self._code.attention_patches:
            raise support.unsupported(
                f"{self._code.attention_patches[0]} is not transformers' own, and paged attention would take its place"
            )
        probe, token = Probe(), torch.zeros((1, 1), dtype=torch.int64, device=self.device)
        custom = fingerprint.custom_code(model, self._code)
        try:
            with self._refusing(custom), running_on(self.device):
                rows = RowModel(model, self._code.patches)
                with watched(rows.module) as even:
                    rows(token, token, None, probe, None)
                self.has_even_states = all(even)  # whether its hidden states can be read
        except support.UnsupportedModel:
            if custom or probe.calls or probe.states or model._can_set_attn_implementation():
                raise
        if not (custom or probe.calls or probe.states):
            raise support.unsupported(f"{self.name} computes attention itself, not through transformers' interface")
        config = model.config.get_text_config()
        layers = getattr(config, "num_decoder_layers", None) or getattr(config, "decoder_layers", None)
        layers, served = layers or config.num_hidden_layers, sum(call.window != SOURCE for call in probe.calls)
        if custom and served < layers and not probe.states:
            raise support.unsupported(
                f"{self.name} has {custom[0].name}, and its {layers} layers called the paged attention {served} times"
            )
        return probe.pools()

    def _try(self, model: Any) -> str | None:
        """Refuse the model unless it passes the trial. Returns why its fused copy may not run, if there is a cause."""
        custom = fingerprint.custom_code(model, self._code)
        callers_code, key = custom and self.callers_code(), (self.architecture(), repr(self._pools))
        if key in _verdicts:
            return _verdicts[key]
        trial = Trial(model, self._pools, callers_code, self.is_opaque())
        layers = self._layers_with(custom)

        def fault(fused: bool, packed: bool) -> str | None:
            """In torch's kernels, which Triton's are tested against."""
            fusion = FusionContext(backend.TORCH, None) if fused else None
            paging = Paging(backend.TORCH, self._pools)
            try:
                rows = RowModel(trial.model, callers_code, paging, fusion, Hooks(), layers if fused else ())
                return trial.fault(rows, packed)
            except RuntimeError as error:
                if not fused or isinstance(error, torch.OutOfMemoryError):
                    raise
                return raised("a trial of its fused layers", error)

        # Hooks make a model run partly unfused, and in rows of one token, so each copy is tried in one of the shapes.
        with self._refusing(callers_code):
            cause = fault(fused=False, packed=False)
            fusion_fault = cause or ("it was not tried" if custom and not layers else fault(fused=True, packed=True))
            if fusion_fault and not cause and not callers_code:
                cause = fault(fused=False, packed=True)
        if cause:
            raise support.unsupported(f"{self.name} has {callers_code[0].name}, and {cause}" if callers_code else cause)
        if trial.telling:
            _verdicts.keep(key, fusion_fault)
        return fusion_fault

    @contextmanager
    def _refusing(self, callers_code: Sequence[object]) -> Iterator[None]:
        """A model that does not fit the paged path may raise anything. The caller's own errors stay as they are."""
        try:
            yield
        except Unserved as cause:
            raise support.unsupported(str(cause)) from None
        except Exception as error:
            if callers_code or isinstance(error, support.UnsupportedModel | torch.OutOfMemoryError | Warning):
                raise
            raise support.unsupported(raised(f"a trial of {self.name}", error)) from error
