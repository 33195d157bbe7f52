"""Checking results against HF `generate`. docs/parity.md gives the rules."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from torch import Tensor

from decodelab import BeamHF, BeamLegacy, Output, Result, Sampling, Speculative, Strategy
from decodelab.engine.inputs.options import Options
from decodelab.experiments.hf.reference import (
    HF,
    RESCALING,
    Hypothesis,
    Rescored,
    Rescorer,
    Rules,
    beyond_hf,
    counterpart,
    hf_arguments,
    renormalizes,
    sampler,
    tolerance,
)
from decodelab.experiments.parity.near_ties import Recorder, SwappedPaths, first_difference
from decodelab.experiments.parity.sampling_test import Draw, draws, within_rounding

Verdict = Literal["equal", "near_tie", "different", "rescored", "fault"]
VERDICTS: tuple[Verdict, ...] = ("equal", "near_tie", "different", "rescored", "fault")
_FORCING = ("forced_bos_token_id", "forced_eos_token_id")


@dataclass(frozen=True)
class Check:
    id: str
    verdict: Verdict
    reason: str | None = None
    reference: list[Hypothesis] = field(default_factory=list)
    output: int = 0  # the one that the reason is about
    step: int | None = None  # from 1
    margin: float | None = None
    allowed: float | None = None  # what rounding explains
    swapped: SwappedPaths | None = None  # at that step
    draws: Sequence[Draw] = ()  # a sampler's, for a test of many results together

    @property
    def differs(self) -> bool:
        return self.verdict not in ("equal", "rescored")


class Parity:
    """Checks the results of one strategy. A beam's should carry their trace; the model must use eager attention.

    HF's outputs are kept in `references`, which those who check one unchanged model may share.
    """

    def __init__(
        self, model: Any, strategy: Strategy, options: Options, tokenizer: Any = None, references: dict | None = None
    ) -> None:
        if type(strategy) is Speculative:  # it promises exactly its base's outputs
            strategy = strategy.base
        self.reference = counterpart(strategy, options)
        self.lacking = beyond_hf(self.reference, options)
        self.exact = self.reference is strategy and not self.lacking
        self.random = sampler(self.reference) is not None
        self.by_distribution = self.exact and isinstance(self.reference, Sampling)
        self.hf = HF(model, self.reference, options, tokenizer)
        self.options, self._rescore = options, Rescorer(model, options.decoder_start_token_id)
        # HF's greedy loop decides as one beam without a penalty would.
        self._beam = self.reference if isinstance(self.reference, BeamHF) else BeamHF(1, 0.0)
        # Whether a score is known to be the log-probability over the length penalty. A beam's includes its processors.
        rescales = any(getattr(options, name) != getattr(Options, name) for name in (*_FORCING, *RESCALING))
        plain = not self.lacking and not rescales
        known = self._rule_known = self.reference is strategy or type(strategy) is BeamLegacy
        self._score_follows = known and (strategy.bounds(options.max_new_tokens).lanes or (plain and not self.random))
        # Where tokens cannot be compared with HF's, each must still be one that its rules allow.
        self._follows_rules = known and not self.lacking and (self.random or not self.exact)
        settings = repr((hf_arguments(self.reference, options), options.stop_strings, options.decoder_start_token_id))
        self._known = ({} if references is None else references).setdefault(settings, {})

    def check(self, result: Result) -> Check:
        """`result` has run, and may have failed on the way."""
        rules = None
        if self._follows_rules:  # a beam's warpers keep more tokens than a lone path's, so it is held to the bans
            rules = self.hf.rules(result.prompt_ids, do_sample=self.by_distribution)
        rescored: list[Rescored] = []
        drawn: list[Draw] = []
        found: list[Check | None] = []
        for output in map(_by_ids, result.outputs):
            again, logits = self._rescore.with_logits(result.prompt_ids, output.token_ids)
            rescored.append(again)
            found.append(self._wrong_score(result.id, output, again))
            if rules:
                own = list(draws(rules, output.token_ids, logits))
                drawn += own
                found.append(self._wrong_end(result, output))
                found += _removed(result.id, output, again, own, rules, logits)
        worst = max(filter(None, found), key=lambda check: check.verdict == "fault", default=None)
        if self.random and not result.error:  # two generators never draw alike
            sample = drawn if self.by_distribution else []
            return dataclasses.replace(worst or Check(result.id, "rescored"), draws=sample)

        recorder = None
        if (prompt := tuple(result.prompt_ids)) not in self._known:
            self._known[prompt], recorder = self._search(result.prompt_ids)
        reference = self._known[prompt]
        return dataclasses.replace(worst or self._judge(result, rescored, reference, recorder), reference=reference)

    def _wrong_end(self, result: Result, output: Output) -> Check | None:
        tokens = tuple(output.token_ids)
        steps = (step for step in range(1, len(tokens) + 1) if self.hf.ends(result.prompt_ids, tokens[:step]))
        if (step := next(steps, None)) == len(tokens):
            return None
        rule = "where none of HF's stop rules holds" if step is None else f"though HF would stop at step {step}"
        reason = f"output {output.index} ends at step {len(tokens)}, {rule}"
        return Check(result.id, "fault", reason, output=output.index, step=step or len(tokens))

    def _search(self, prompt: list[int]) -> tuple[list[Hypothesis], Recorder]:
        """A recorder is too large to keep, and is needed again only for a difference."""
        candidates = 4 * (2 + len(self.options.eos)) * self._beam.num_beams + 32
        recorder = Recorder(len(self.hf.context(prompt)), candidates)
        before = self.options.logits_processor if renormalizes(self.reference, self.options) else ()
        more = {"logits_processor": [*before, recorder], "return_dict_in_generate": True, "output_scores": True}
        if self.random:
            more |= {"do_sample": False, "num_return_sequences": 1}
        return list(filter(self._is_real, self.hf.generate([prompt], **more)[0])), recorder

    def _is_real(self, one: Hypothesis) -> bool:
        """HF fills up with dead duplicates, whose totals are near -1e9."""
        return one.score is None or one.score * len(one.tokens) ** self._beam.length_penalty > -1e8

    def _judge(
        self, result: Result, rescored: list[Rescored], reference: list[Hypothesis], recorder: Recorder | None
    ) -> Check:
        def recorded() -> Recorder:
            return recorder or self._search(result.prompt_ids)[1]

        if result.error:
            if not all(recorded().totals):
                return Check(result.id, "equal", "HF is left without a token too")
            reason = f"it failed where HF does not: {result.error}"
            own_rule = not self._rule_known and "finished nothing" in result.error  # as a constraint may demand
            return Check(result.id, "different" if self.lacking or own_rule else "fault", reason)
        hf_scores = {one.tokens: one.score for one in reference}
        for output, again in zip(result.outputs, rescored, strict=True):
            score = None if again.token_error else hf_scores.get(tuple(output.token_ids))  # comparable in float32
            if score is not None and (wrong := _other_score(result.id, output, score)):
                return wrong if self.exact else dataclasses.replace(wrong, verdict="different")
        ours, theirs = [tuple(output.token_ids) for output in result.outputs], [one.tokens for one in reference]
        if ours == theirs:
            return Check(result.id, "equal")
        index = next((i for i, (mine, other) in enumerate(zip(ours, theirs, strict=False)) if mine != other), 0)
        if not self.exact:
            return Check(result.id, "different", output=index)
        if result.trace is None and self._beam.num_beams > 1:
            reason = "the saved outputs are not HF's, and without their search's trace the margin is unknown"
            return Check(result.id, "different", reason, output=index)

        limit, ends = self.options.max_new_tokens, partial(self.hf.ends, result.prompt_ids)
        decision = first_difference(result.trace, ours, theirs, recorded(), self._beam, limit, ends)
        error = max(one.token_error for one in rescored)
        if self._beam.num_beams > 1:  # beams are ranked by their totals
            error = max(error, *(one.total_error for one in rescored))
        allowed = 2 * error / decision.divisor if error else tolerance(decision.scale)
        how = f", by a margin of {decision.margin:.2g} where rounding explains {allowed:.2g}"
        if decision.margin == math.inf:
            how = ", and HF rules out our choice or ranks it far down"
        return Check(
            result.id,
            verdict="near_tie" if decision.margin < allowed else "fault",
            reason=f"step {decision.step} differs in {decision.what}{how}",
            output=index,
            step=decision.step,
            margin=decision.margin,
            allowed=allowed,
            swapped=decision.swapped,
        )

    def _wrong_score(self, id: str, output: Output, again: Rescored) -> Check | None:
        for step, error in enumerate(again.errors(output.token_logprobs), 1):
            if error > again.allowed:
                reason = (
                    f"output {output.index} has the log-probability {output.logprob:.5f}; "
                    f"HF's forward pass gives {again.logprobs.sum().item():.5f}, and the two part at step {step}"
                )
                return Check(id, "fault", reason, output=output.index, step=step, margin=error, allowed=again.allowed)
        expected = output.logprob / max(1, len(output.token_ids)) ** float(self._beam.length_penalty)
        return _other_score(id, output, expected) if self._score_follows else None


def has_run(result: Result) -> bool:
    """One that failed before its first step has nothing to check."""
    return result.stats.time_to_first_token is not None


def _by_ids(output: Output) -> Output:
    """As much of it as its ids can show. Whatever the model was fed later, the first token follows the prompt."""
    if not output.fed_embeddings:
        return output
    first = output.token_logprobs[:1]
    return dataclasses.replace(output, token_ids=output.token_ids[:1], token_logprobs=first, logprob=sum(first))


def _other_score(id: str, output: Output, expected: float) -> Check | None:
    margin, allowed = abs(output.score - expected), tolerance(expected)
    if margin <= allowed:
        return None
    reason = f"output {output.index} has the score {output.score:.5f}; HF's rule gives {expected:.5f}"
    return Check(id, "fault", reason, output=output.index, step=len(output.token_ids), margin=margin, allowed=allowed)


def _removed(id: str, output: Output, again: Rescored, own: list[Draw], rules: Rules, logits: Tensor) -> list[Check]:
    """A check for each token of `output` that HF could not have chosen."""
    found, tokens = [], output.token_ids
    for step in (step for step, draw in enumerate(own) if draw.removed):
        allowed = 2 * again.token_error or tolerance(again.logprobs[step].item())
        near = within_rounding(rules, tokens[:step], tokens[step], logits[step], allowed)
        reason = (
            f"output {output.index} has the token {tokens[step]} at step {step + 1}, which HF's rules remove; "
            f"rounding of {allowed:.2g} {'explains' if near else 'does not explain'} that"
        )
        verdict: Verdict = "near_tie" if near else "fault"
        found.append(Check(id, verdict, reason, output=output.index, step=step + 1, allowed=allowed))
    return found
