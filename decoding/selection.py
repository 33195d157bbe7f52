"""Choosing among another strategy's outputs: best-of-n, majority vote and minimum Bayes risk."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from decodelab.decoding import scorers
from decodelab.decoding.arguments import check_callable, check_tokenizer
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.votes import Extract
from decodelab.decoding.wrapper import Wrapper
from decodelab.engine.inputs.request import Request
from decodelab.engine.protocol.search import Main
from decodelab.engine.protocol.strategy import Strategy
from decodelab.engine.results.result import Output


@dataclass(frozen=True)
class Selection(Wrapper):
    """The outputs of `base` with new scores, best first. Ties keep their order, and a score of -inf drops an output."""

    base: Strategy = field(default=Sampling(n=8), kw_only=True)

    splittable = True
    _outside_steps = (*Wrapper._outside_steps, "scores")

    def __post_init__(self) -> None:
        if not isinstance(self.base, Strategy):
            raise TypeError(f"base must be a Strategy, such as Sampling(n=8), not {self.base!r}")

    def prepare_request(self, request: Request, tokenizer: Any) -> Any:
        check_tokenizer(self, tokenizer)
        return super().prepare_request(request, tokenizer)

    def as_program(self) -> Main | None:
        return self.base.as_program()

    def select_outputs(self, outputs: list[Output], request: Request) -> list[Output]:
        outputs = self.base.select_outputs(outputs, request)
        scores = self.scores(outputs, request) if outputs else []
        scored = [replace(one, score=score) for one, score in zip(outputs, scores, strict=True) if score > -math.inf]
        return sorted(scored, key=lambda one: -one.score)

    def scores(self, outputs: list[Output], request: Request) -> list[float]:
        raise NotImplementedError


@dataclass(frozen=True)
class BestOfN(Selection):
    """An output scores what `scorer` gives it (Cobbe et al., 2021)."""

    scorer: scorers.Scorer = scorers.mean_logprob

    splittable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_callable("scorer", self.scorer)

    def scores(self, outputs: list[Output], request: Request) -> list[float]:
        common: dict[str, Any] = {"finished": True, "prompt": request.prompt, "record": request.record}
        asked = [
            scorers.Candidate(text=one.text or "", token_ids=list(one.token_ids), logprob=one.logprob, **common)
            for one in outputs
        ]
        return scorers.numbers("scorer", self.scorer(asked), len(outputs)).tolist()


@dataclass(frozen=True)
class MajorityVote(Selection):
    """An output scores the share of the outputs that give its answer (Wang et al., 2023).

    `extract` turns a text into its answer, or None, which scores 0.
    """

    extract: Extract = str.strip

    splittable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_callable("extract", self.extract)

    def scores(self, outputs: list[Output], request: Request) -> list[float]:
        answers = [self.extract(one.text or "") for one in outputs]
        votes = Counter(answer for answer in answers if answer is not None)
        return [votes[answer] / len(outputs) for answer in answers]


def chrf(hypotheses: list[str], references: list[str]) -> list[float]:
    """sacrebleu's sentence chrF of each pair."""
    from sacrebleu.metrics import CHRF

    metric = CHRF()
    return [metric.sentence_score(one, [other]).score for one, other in zip(hypotheses, references, strict=True)]


@dataclass(frozen=True)
class MBR(Selection):
    """An output scores its mean utility, with each output in turn as the reference (Eikema and Aziz, 2022).

    `utility` gets the hypotheses and references of all distinct pairs of texts, and returns a number for each pair.
    """

    utility: Callable[[list[str], list[str]], Sequence[float] | Tensor] = chrf

    splittable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_callable("utility", self.utility)

    def scores(self, outputs: list[Output], request: Request) -> list[float]:
        texts = [one.text or "" for one in outputs]
        pairs = list(dict.fromkeys((hypothesis, reference) for hypothesis in texts for reference in texts))
        values = self.utility([hypothesis for hypothesis, _ in pairs], [reference for _, reference in pairs])
        utility = dict(zip(pairs, scorers.numbers("utility", values, len(pairs)).tolist(), strict=True))
        return [math.fsum(utility[hypothesis, reference] for reference in texts) / len(texts) for hypothesis in texts]
