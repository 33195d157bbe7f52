"""A sequence- or token-classification model as a scorer."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from decodelab.decoding.arguments import check_callable
from decodelab.decoding.node import Node
from decodelab.decoding.node_scores import score_nodes
from decodelab.decoding.scorers import Candidate
from decodelab.engine.base import checks
from decodelab.engine.base.errors import no_tokenizer
from decodelab.engine.base.modes import running_on
from decodelab.engine.inputs.request import Prompt
from decodelab.engine.models import support
from decodelab.engine.models.loading import load_classifier, load_tokenizer
from decodelab.engine.results.compute import Compute, Meter, current_meter
from decodelab.engine.results.model_size import ModelSize
from decodelab.reward import formats
from decodelab.reward.paged import PagedClassifier
from decodelab.reward.whole import WholeClassifier, agree

logger = logging.getLogger("decodelab")

_SAMPLE = "A short text."


class RewardModel:
    """The probability that a classifier gives `label`, for a whole text or at its last token.

    `label` is an index or a name. The classifier reads `format(prompt, text)` with its own tokenizer: by default the
    two in its chat template, or joined if it has none. A causal one caches its keys, so that a text which continues an
    earlier one costs only what it adds. It is a scorer for any strategy, and a program awaits `score`.
    """

    def __init__(
        self,
        name_or_model: Any,
        tokenizer: Any = None,
        *,
        label: int | str = -1,
        format: Callable[[Prompt, str], Prompt] | None = None,
    ) -> None:
        if format is not None:
            check_callable("format", format)
        named = isinstance(name_or_model, str | os.PathLike)
        self.model = load_classifier(name_or_model) if named else name_or_model
        self._classifier = classifier = _checked_classifier(self.model)
        self.tokenizer = _tokenizer(tokenizer, classifier)
        self._format, self._size, self._causal = format, ModelSize.of(classifier), _is_causal(classifier)
        self._context, self._vocab = _context(classifier), classifier.get_input_embeddings().weight.shape[0]
        self._sample = self._checked(formats.encoded(self.tokenizer, _SAMPLE)[-self._context + 1 :])
        with running_on(classifier.device):
            self._whole = WholeClassifier(classifier, self._sample)
            self._label = _label_index(label, classifier.config, self._whole.labels)
            self._paged = self._make_paged() if self._causal else None
        self._lock = threading.RLock()
        # For each meter, the tree of the tokens that it has paid for: a node's number, by its parent's and its token.
        self._paid = weakref.WeakKeyDictionary[Meter, dict[tuple[int, int], int]]()

    def __repr__(self) -> str:
        return f"RewardModel({self._classifier.name_or_path or type(self._classifier).__name__!r}, label={self._label})"

    def __call__(self, candidates: Iterable[Candidate]) -> list[float]:
        candidates = list(candidates)
        sequences = [self._tokens(one.prompt, one.text) for one in candidates]
        scores = self._scores(sequences)
        self._charge(sequences, [one.meter or current_meter() for one in candidates])
        return scores

    async def score(self, nodes: Iterable[Node]) -> list[float]:
        """A number for each of a program's nodes. The programs that ask at the same time share a pass."""
        return await score_nodes(self, nodes)

    def clear_cache(self) -> None:
        """Forget the cached keys, and give their memory back."""
        with self._lock:
            if self._paged:
                self._paged.clear_cache()

    def _tokens(self, prompt: Prompt, text: str | None) -> list[int]:
        """Those that the number depends on. A causal sequence classifier gives it at the last token that is no pad."""
        if text is None:
            raise no_tokenizer("the text that RewardModel reads")
        whole = self._format(prompt, text) if self._format else formats.default(self.tokenizer, prompt, text)
        ids = formats.encoded(self.tokenizer, whole)
        while self._causal and not self._whole.by_token and len(ids) > 1 and ids[-1] == self._whole.pad_token:
            ids.pop()
        return self._checked(ids)

    def _checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise ValueError("the reward model was given a text without tokens")
        if len(ids) > self._context:
            raise ValueError(
                f"a text of {len(ids)} tokens exceeds the reward model's context of {self._context}; lower "
                "max_new_tokens, or give a format that shortens the text"
            )
        if not 0 <= min(ids) <= max(ids) < self._vocab:
            raise ValueError(
                f"a text has token ids from {min(ids)} to {max(ids)}, and the reward model's vocabulary has "
                f"{self._vocab}; is the tokenizer its own?"
            )
        return ids

    def _scores(self, sequences: Sequence[list[int]]) -> list[float]:
        distinct = {key: place for place, key in enumerate(dict.fromkeys(map(tuple, sequences)))}
        if not distinct:
            return []
        with self._lock, running_on(self._classifier.device):
            if self._paged and not self._paged.is_current:
                self._paged = self._make_paged()
            logits = (self._paged or self._whole)(list(map(list, distinct)))
            scores = self._probability(logits.cpu().double()).tolist()
        return [scores[distinct[tuple(ids)]] for ids in sequences]

    def _probability(self, logits: Tensor) -> Tensor:
        if logits.isnan().any():
            raise ValueError("the reward model's logits hold NaN")
        apart = logits.shape[1] == 1 or self._classifier.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if apart else logits.softmax(1))[:, self._label]

    def _make_paged(self) -> PagedClassifier | None:
        try:
            paged = PagedClassifier(self._classifier)
            if not agree(paged([self._sample]), self._whole([self._sample])):
                raise ValueError("its head does more than classify the last token")
        except ValueError as error:
            cause = str(error).split(". ")[0]
            logger.warning("%s has no cache, and reads each text whole: %s", type(self._classifier).__name__, cause)
            return None
        return paged

    def _charge(self, sequences: Sequence[list[int]], meters: Sequence[Meter | None]) -> None:
        with self._lock:
            for ids, meter in zip(sequences, meters, strict=True):
                if meter:
                    meter.charge(self._price(ids, meter))

    def _price(self, ids: list[int], meter: Meter) -> Compute:
        """A causal model needs only the tokens that it has not read for this meter, whatever its cache holds."""
        if not self._causal:
            return self._size.bidirectional(len(ids))
        tree, node = self._paid.setdefault(meter, {}), 0
        known = len(tree)
        for token in ids:
            node = tree.setdefault((node, token), len(tree) + 1)
        return self._size.causal(range(len(ids) - (len(tree) - known), len(ids)), rows=1)


def _checked_classifier(model: Any) -> Any:
    model = support.unwrapped(model)
    kinds = ("ForSequenceClassification", "ForTokenClassification")
    if not any(kind.__name__.endswith(kinds) for kind in model.__class__.__mro__):
        raise ValueError(
            f"{model.__class__.__name__} is not a sequence- or token-classification model; load one with "
            "AutoModelForSequenceClassification or AutoModelForTokenClassification"
        )
    if support.is_sharded(model):
        raise ValueError("a reward model cannot be sharded; load it whole, and it runs on rank 0")
    return model


def _tokenizer(given: Any, model: Any) -> Any:
    """By default the one that lies where the model was loaded from."""
    if given is None or isinstance(given, str | os.PathLike):
        name = given or model.name_or_path
        if (given := load_tokenizer(name, None) if name else None) is None:
            raise ValueError("found no tokenizer for the reward model; give one, as in RewardModel(model, tokenizer)")
    if not hasattr(given, "decode"):
        raise TypeError(f"tokenizer must be a transformers tokenizer, its name or None, not {given!r}")
    return given


def _label_index(label: int | str, config: Any, count: int) -> int:
    if not isinstance(label, str):
        return checks.integer("label", label, -count, count - 1) % count
    names = {name: int(index) for index, name in config.id2label.items()}
    if label not in names:
        raise ValueError(f"the reward model has no label {label!r}; its labels are {', '.join(names):.200}")
    return names[label]


def _is_causal(model: Any) -> bool:
    config = model.config.get_text_config()
    flags = [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]
    both_ways = getattr(config, "is_causal", True) is False or getattr(config, "use_bidirectional_attention", False)
    return bool(flags) and all(flags) and not both_ways


def _context(model: Any) -> int:
    """The most tokens in a text. RoBERTa's positions start after its padding index; XLNet's -1 is no limit."""
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding, most = getattr(positions, "padding_idx", None), support.context(model.config, paged=True).tokens
    return most - (0 if padding is None else padding + 1) if most > 0 else 2**31
