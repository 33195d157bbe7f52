"""Checking results against HF `generate`. docs/parity.md gives the rules."""

from dataclasses import dataclass
from typing import Any, Literal

from decodelab import BeamHF, Greedy, Result, Strategy
from decodelab.engine.request import Options
from decodelab.experiments.margins import Recorder, first_difference
from decodelab.experiments.reference import TOLERANCE, Hypothesis, Rescored, Rescorer, counterpart, hf_generate

Verdict = Literal["equal", "near_tie", "different", "fault"]
VERDICTS: tuple[Verdict, ...] = ("equal", "near_tie", "different", "fault")


@dataclass(frozen=True)
class Check:
    id: str
    verdict: Verdict
    reason: str | None
    reference: list[Hypothesis]


def _allowed(score: float) -> float:
    return TOLERANCE * max(1.0, abs(score))


class Parity:
    """Checks the results of one strategy. They must carry their trace, and the model must use eager attention."""

    def __init__(self, model: Any, strategy: Strategy, options: Options) -> None:
        self.reference = counterpart(strategy, options)
        self.exact = self.reference is strategy
        self._model, self._options, self._rescore = model, options, Rescorer(model)
        # HF's greedy loop decides as one beam without a penalty would.
        self._beam = BeamHF(1, 0.0) if isinstance(self.reference, Greedy) else self.reference

    def check(self, result: Result) -> Check:
        recorder = Recorder(len(result.prompt_ids), 4 * (2 + len(self._options.eos)) * self._beam.num_beams + 32)
        more = {"logits_processor": [recorder], "return_dict_in_generate": True, "output_scores": True}
        (reference,) = hf_generate(self._model, [result.prompt_ids], self.reference, self._options, **more)
        reference = [one for one in reference if self._is_real(one)]
        return Check(result.id, *self._judge(result, reference, recorder), reference)

    def _is_real(self, one: Hypothesis) -> bool:
        """HF fills up with dead duplicates, whose totals are near -1e9."""
        return one.score is None or one.score * len(one.tokens) ** self._beam.length_penalty > -1e8

    def _judge(self, result: Result, reference: list[Hypothesis], recorder: Recorder) -> tuple[Verdict, str | None]:
        rescored = [self._rescore(result.prompt_ids, output.token_ids) for output in result.outputs]
        if reason := self._wrong_score(result, reference, rescored):
            return "fault", reason
        ours, theirs = [tuple(output.token_ids) for output in result.outputs], [one.tokens for one in reference]
        if ours == theirs:
            return "equal", None
        if not self.exact:
            return "different", None

        assert result.trace is not None
        decision = first_difference(result.trace, ours, theirs, recorder, self._beam, self._options)
        error = max(max(one.token_error, one.total_error * (self._beam.num_beams > 1)) for one in rescored)
        allowed = 2 * error / decision.divisor if error else _allowed(decision.scale)
        reason = (
            f"step {decision.step} differs in {decision.what}, "
            f"by a margin of {decision.margin:.2g} where rounding explains {allowed:.2g}"
        )
        return "near_tie" if decision.margin < allowed else "fault", reason

    def _wrong_score(self, result: Result, reference: list[Hypothesis], rescored: list[Rescored]) -> str | None:
        hf_scores = dict(reference)
        forced = (self._options.forced_bos_token_id, self._options.forced_eos_token_id) != (None, None)
        for index, (output, again) in enumerate(zip(result.outputs, rescored, strict=True)):
            if again.excess(output.token_logprobs) > 1:
                truth = again.logprobs.sum().item()
                return (
                    f"output {index} has the log-probability {output.logprob:.5f}; HF's forward pass gives {truth:.5f}"
                )
            # HF's score serves where it has one in float32. Elsewhere the score must follow from the checked tokens.
            expected = None if again.token_error else hf_scores.get(tuple(output.token_ids))
            if expected is None and not forced:
                expected = output.logprob / max(1, len(output.token_ids)) ** self._beam.length_penalty
            if self.exact and expected is not None and not abs(output.score - expected) <= _allowed(expected):
                return f"output {index} has the score {output.score:.5f}; HF's rule gives {expected:.5f}"
        return None
