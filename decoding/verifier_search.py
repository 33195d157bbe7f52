"""What the tree searches under a process reward model have in common."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field

from decodelab.decoding import scorers
from decodelab.decoding.arguments import check_callable, check_delimiter
from decodelab.decoding.node_scores import score_nodes
from decodelab.decoding.sampled_program import SampledProgram
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.votes import Extract, Scored
from decodelab.engine.base import checks

_AGGREGATES: dict[str, Callable[[float, float], float]] = {
    "last": lambda path, step: step,
    "min": min,
    "product": operator.mul,
}


def mean_probability(candidates: list[scorers.Candidate]) -> list[float]:
    """The geometric mean of the tokens' probabilities. Like a reward model's numbers, it lies between 0 and 1."""
    return list(map(math.exp, scorers.mean_logprob(candidates)))


@dataclass(frozen=True)
class VerifierSearch(SampledProgram):
    """A step ends with the token that completes `delimiter`. `scorer` gives a reward to the text up to each step, and
    a path's reward is the `aggregate` of its steps'. With `extract`, the outputs vote with their rewards as weights.
    """

    scorer: scorers.Scorer = mean_probability
    n: int = 16
    delimiter: str = field(default="\n\n", kw_only=True)
    aggregate: str = field(default="last", kw_only=True)
    extract: Extract | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_callable("scorer", self.scorer)
        checks.integer("n", self.n, 1)
        check_delimiter(self.delimiter)
        checks.choice("aggregate", self.aggregate, _AGGREGATES)
        if self.extract is not None:
            check_callable("extract", self.extract)

    async def children(self, parent: Scored, draws: Sampling, until: str | None) -> list[Scored]:
        """The steps drawn after `parent` that are not ruled out, with their paths' rewards."""
        steps = await parent.node.generate(draws, until=until)
        keys = [tuple(step.token_ids) for step in steps]
        distinct = dict(zip(keys, steps, strict=True))  # a reward model is paid once for equal steps
        rewards = dict(zip(distinct, await score_nodes(self.scorer, list(distinct.values())), strict=True))
        scored = [Scored(step, rewards[key]) for step, key in zip(steps, keys, strict=True) if rewards[key] > -math.inf]
        if self.aggregate == "product" and any(one.score < 0 for one in scored):
            raise ValueError('aggregate="product" needs a scorer whose numbers are at least 0')
        if len(parent.node) == 0:  # the root has no reward
            return scored
        return [Scored(step, _AGGREGATES[self.aggregate](parent.score, reward)) for step, reward in scored]
