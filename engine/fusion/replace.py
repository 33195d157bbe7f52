"""Replacing, in the engine's copy of a model, the modules that the fused kernels can compute.

Names and classes do not count. A module is replaced if its trace has a known structure, and if the replacement then
reproduces a trial of that very instance. The trial alone would miss a rule that acts only at large values or late
positions, and the trace alone another order of the values within a tensor.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from decodelab.engine.fusion.modules import FusedLayer, replacement
from decodelab.engine.fusion.projection import FusionContext, Projection, Replacement, is_linear
from decodelab.engine.fusion.structures import Layer, Structure, leaf, recognise
from decodelab.engine.fusion.tracing import Call, Trace, Unfit
from decodelab.engine.fusion.trial import reproduces
from decodelab.kernels.backend import Backend

_Hooked = Mapping[nn.Module, bool]  # for each module with hooks, whether some are pre-hooks


def fuse(model: nn.Module, fusion: FusionContext, hooked: _Hooked, run: Callable[[], object]) -> list[str]:
    """Replace parts of `model`, which must have no custom code. `run` calls it on a few tokens, or does nothing.

    The modules around a hooked one are left as they are, since their replacements would not call it. So is one with
    a pre-hook, which may set its attributes. Returns a phrase for each other kind of module that stays slow.
    """
    survey = _Survey(model, fusion.backend, hooked, run, overwrite=True)
    if survey.reads_inputs_again:
        survey = _Survey(model, fusion.backend, hooked, run, overwrite=False)
    adapters = [path for path, part in model.named_modules() if _is_unfused_adapter(part, hooked)]
    slow = [f"the adapter on {path}: not fused" for path in adapters[:1]] + survey.left_slow()
    _replace(model, fusion, survey, hooked)
    return slow


class _Survey:
    """Judges each module as its call ends, which is after those of its children.

    With `overwrite`, a layer's input is then filled with NaN. The logits so show whether anything reads it again, in
    which case a fused layer may not add to it in place.
    """

    def __init__(
        self, model: nn.Module, backend: Backend, hooked: _Hooked, run: Callable[[], object], overwrite: bool
    ) -> None:
        self.overwrite, self.reads_inputs_again = overwrite, False
        self.chosen: dict[nn.Module, Structure] = {}
        self._backend, self._hooked = backend, hooked
        self._calls: dict[nn.Module, Call] = {}
        self._causes: dict[nn.Module, str] = {}
        self._has_overwritten = False
        self._judging = False  # a trial may call the module's children again
        with ExitStack() as hooks:
            for part in _candidates(model):
                hooks.enter_context(part.register_forward_hook(self._judge, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(self._check_logits))
            run()

    def left_slow(self) -> list[str]:
        """Only the innermost causes, and none that is a hook or an adapter."""
        phrases = []
        for part, cause in self._causes.items():
            within = list(part.modules())[1:]
            explained = any(one in self._causes or _is_unfused_adapter(one, self._hooked) for one in within)
            if _has_weights(part) and not explained:
                phrases.append(f"{type(part).__name__}: not fused, since {cause}")
        return list(dict.fromkeys(phrases))

    def _judge(self, part: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        if self._judging:
            return
        call, again = Call(args, kwargs, output), part in self._calls
        self._calls[part] = call
        if not (isinstance(call.input, Tensor) and call.input.is_floating_point()) or self._serves_hooks(part):
            return
        self._judging = True
        try:
            if again and part in self.chosen:
                del self.chosen[part]
                raise Unfit("it is called more than once in a pass")
            if not again and (structure := recognise(part, Trace(call, self._leaf, self._calls))):
                if not reproduces(structure, part, self._calls, self._backend):
                    raise Unfit("its replacement gave another result in a trial")
                self.chosen[part] = structure
                if self.overwrite and isinstance(structure, Layer):
                    call.input.fill_(torch.nan)
                    self._has_overwritten = True
        except Unfit as cause:
            self._causes[part] = str(cause)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # it is called in another way, or a kernel does not compile for this card
            self._causes[part] = f"a trial of its replacement raised {type(error).__name__}: {error}".splitlines()[0]
        finally:
            self._judging = False

    def _check_logits(self, _: nn.Module, __: tuple, output: Any) -> None:
        self.reads_inputs_again = self._has_overwritten and bool(output[0].isnan().any())

    def _serves_hooks(self, part: nn.Module) -> bool:
        if not self._hooked:
            return False
        return self._hooked.get(part) or any(one in self._hooked for one in list(part.modules())[1:])

    def _leaf(self, child: nn.Module) -> tuple[str, object] | None:
        if is_linear(child, self._hooked):
            return "linear", child
        return leaf(child, self.chosen.get(child)) if child in self.chosen or _has_weights(child) else None


def _candidates(module: nn.Module) -> Iterator[nn.Module]:
    """The modules of a model's own classes. PEFT may give one that it wraps other weights for the length of a call."""
    for child in module.children():
        home = type(child).__module__
        if home.startswith("transformers.models.") and not isinstance(child, PreTrainedModel):
            yield child
        if child._modules and not home.startswith("peft."):
            yield from _candidates(child)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_unfused_adapter(module: nn.Module, hooked: _Hooked) -> bool:
    return "base_layer" in module._modules and (hooked.get(module) or not is_linear(module, hooked))


def _replace(module: nn.Module, fusion: FusionContext, survey: _Survey, hooked: _Hooked) -> None:
    for name, child in list(module.named_children()):
        own = fusion._replace(packed=None) if child in hooked else fusion  # a hook may edit its module's weights
        ours: Replacement | None = None
        if is_linear(child, hooked) and not hooked.get(child):
            ours = Projection(child, own)
        elif child in survey.chosen:
            ours = replacement(survey.chosen[child], own)
        if ours is not None:
            ours.stand_in_for(child)
            setattr(module, name, ours)
        if isinstance(ours, FusedLayer):
            ours.overwrites_input = survey.overwrite
            _replace(ours, own, survey, hooked)
        elif ours is None and not type(child).__module__.startswith("peft."):
            _replace(child, own, survey, hooked)
