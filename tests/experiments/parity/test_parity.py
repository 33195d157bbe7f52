import dataclasses
import random
from collections import Counter

import numpy as np
import pytest
import torch

from decodelab import BeamHF, BeamLegacy, Engine, Greedy, Sampling, Speculative
from decodelab.engine.inputs.options import Options
from decodelab.experiments.hf.reference import HF, Rescorer
from decodelab.experiments.parity import sampling_test
from decodelab.experiments.parity.verdicts import Parity
from tests import faults
from tests.models import SEQ2SEQ, blurred, shared, table_model, tiny
from tests.references import random_prompt

OPTIONS = Options(max_new_tokens=12, min_new_tokens=2, eos_token_id=(2, 5, 9))
HALF_DTYPES = [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.extended)]
HALF_FAMILIES = ["llama", *(pytest.param(family, marks=pytest.mark.extended) for family in ("gpt2", "qwen3"))]


def random_prompts(count):
    rng = random.Random(0)
    return [random_prompt(rng) for _ in range(count)]


def checks(model, strategy, options=OPTIONS, prompts=None, reference=None, known=None):
    prompts = prompts or random_prompts(10)
    results = Engine(model).generate(prompts, strategy, seed=0, **dataclasses.asdict(options) | {"trace": True})
    return [Parity(reference or model, strategy, options, references=known).check(result) for result in results]


def verdicts(*args, **kwargs):
    return Counter(check.verdict for check in checks(*args, **kwargs))


@pytest.mark.parametrize("strategy", [Greedy(), BeamHF(1), BeamHF(4, 2.0, "never", 3)], ids=repr)
def test_a_sound_engine_is_equal_whatever_the_model_ships(strategy):
    model = tiny()
    model.generation_config.update(do_sample=True, repetition_penalty=3.0, num_beams=2, eos_token_id=1)
    assert verdicts(model, strategy) == {"equal": 10}
    assert model.generation_config.repetition_penalty == 3.0


@pytest.mark.parametrize("strategy", [Greedy(), BeamHF(2, 0.0)], ids=repr)
def test_the_rounding_of_hfs_own_log_softmax_is_no_fault(strategy):
    """A CPU's float32 sum loses the many tiny probabilities that follow a large one."""
    model = tiny(vocab_size=2**17)
    model.lm_head = torch.nn.Linear(32, 2**17, device=model.device).requires_grad_(False)
    model.lm_head.weight.zero_()
    model.lm_head.bias.fill_(-17.0)[:2] = torch.tensor([0.0, -3.0])
    assert verdicts(model, strategy, Options(max_new_tokens=4, eos_token_id=()), [[1, 2]]) == {"equal": 1}


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_an_encoder_decoder_is_checked_from_the_start_token_that_it_was_given(family, monkeypatch):
    options, sources = dataclasses.replace(OPTIONS, decoder_start_token_id=7, no_repeat_ngram_size=1), [[3, 4, 8], [6]]
    for strategy, verdict in (Greedy(), "equal"), (BeamHF(3), "equal"), (Sampling(n=2, top_k=3), "rescored"):
        assert verdicts(shared(family), strategy, options, sources) == {verdict: 2}
    assert not verdicts(tiny(family).bfloat16(), BeamHF(3), options, sources)["fault"]
    faults.second_best(monkeypatch)
    assert (
        verdicts(shared(family), Greedy(), dataclasses.replace(options, no_repeat_ngram_size=0), sources)["fault"] == 2
    )


def test_an_adapted_model_is_checked_without_the_settings_of_the_model_inside():
    peft, model = pytest.importorskip("peft"), tiny()
    model.generation_config.repetition_penalty, model.generation_config.suppress_tokens = 3.0, list(range(10))
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    assert verdicts(adapted, BeamHF(2)) == {"equal": 10}


def test_speculation_is_held_to_its_base(monkeypatch):
    assert verdicts(shared(), Speculative(blurred(shared()), 3, branching=[2])) == {"equal": 10}
    target, draft = (table_model(3, {}, shares) for shares in ([0.5, 0.3, 0.2], [0.1, 0.2, 0.7]))

    def p_value():
        (check,) = checks(target, Speculative(draft, 3, Sampling(n=20)), Options(16), [[0]])
        return sampling_test.p_value(check.draws)

    assert p_value() > sampling_test.LEVEL
    faults.every_draft_accepted(monkeypatch)
    assert p_value() < sampling_test.LEVEL


def test_hfs_dead_duplicates_are_no_difference():
    model = table_model(3, {(0, ...): [0.6, 0.4, 0.0]})
    assert verdicts(model, BeamHF(4, num_return_sequences=4), Options(1), [[0]]) == {"equal": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("plant", "strategy", "reason"),
    [
        (faults.wrong_length_penalty, BeamHF(3), "HF's rule gives"),
        (faults.shifted_position, BeamHF(3), "HF's forward pass gives"),
        (faults.shifted_position, Greedy(), "HF's forward pass gives"),
        (faults.shifted_position, BeamLegacy(3), "HF's forward pass gives"),
        (faults.missed_ban, BeamHF(3), "which hypotheses finish"),
        (faults.missed_ban, BeamLegacy(3), "which HF's rules remove"),
        (faults.missed_ban, BeamHF(3, sampling=Sampling()), "which HF's rules remove"),
        (faults.missed_top_k, Sampling(top_k=2), "which HF's rules remove"),
        (faults.missed_ban, Speculative(), "rules out our choice"),
        (faults.ignored_eos, Sampling(4), "though HF would stop"),
        (faults.early_end, Sampling(), "none of HF's stop rules"),
        (faults.hasty_stop, BeamHF(3, 2.0, "never"), "when to stop"),
        (faults.second_best, Greedy(), "which tokens go on"),
    ],
)
def test_a_planted_fault_is_a_fault(plant, strategy, reason, dtype, monkeypatch):
    plant(monkeypatch)
    found = checks(tiny().to(dtype), strategy)
    assert any(check.verdict == "fault" and reason in check.reason for check in found)
    assert dtype != torch.float32 or all(check.verdict != "near_tie" for check in found)


@pytest.mark.parametrize(("gap", "verdict"), [(2e-6, "near_tie"), (2e-5, "near_tie"), (3e-4, "fault")])
@pytest.mark.parametrize(
    ("strategy", "first", "eos", "what"),
    [
        (Greedy(), lambda d: [0.05, 0.4, 0.4 - d, 0.15 + d], (), "which tokens go on"),
        (BeamHF(2, num_return_sequences=2), lambda d: [0.5, 0.2, 0.2 - d, 0.1 + d], (), "which tokens go on"),
        (BeamHF(2, 0.0, False, 2), lambda d: [0.5, 0.2, 0.2 - d, 0.1 + d], (1,), "which hypotheses finish"),
        (BeamHF(2), lambda d: [0.05, 0.4, 0.4 - d, 0.15 + d], (), "the final ranking"),
    ],
)
def test_only_a_margin_within_rounding_is_excused(strategy, first, eos, what, gap, verdict):
    """The engine's model and the reference agree on token 1, and put token 2 just below and just above it."""
    ours, theirs = (table_model(4, {(0, ...): first(d / 2)}, [0.001, 0.002, 0.003, 0.994]) for d in (gap, -gap))
    (check,) = checks(ours, strategy, Options(2, eos_token_id=eos), [[0]], reference=theirs)
    assert check.verdict == verdict
    assert what in check.reason


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("strategy", [Greedy(), BeamHF(4, num_return_sequences=2)], ids=repr)
@pytest.mark.parametrize("family", HALF_FAMILIES)
def test_half_precision_differs_only_in_near_ties(family, strategy, dtype):
    """In bfloat16, even HF's float32 run finds other beams for three prompts in ten, so a share needs many prompts."""
    found = verdicts(tiny(family).to(dtype), strategy, prompts=random_prompts(40))
    assert found["equal"] + found["near_tie"] == 40
    assert found["equal"] >= 20


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("family", HALF_FAMILIES)
def test_half_precision_is_about_as_near_to_float32_as_hfs(family, dtype, monkeypatch):
    model = tiny(family).to(dtype)
    rescore = Rescorer(model)

    def error_over_hfs():
        ours, theirs = [], []
        for result in Engine(model).generate(random_prompts(40), Sampling(), seed=0, max_new_tokens=12):
            (output,) = result.outputs
            exact, logits = rescore.with_logits(result.prompt_ids, output.token_ids)
            ours.append(torch.tensor(output.token_logprobs) - exact.logprobs)
            theirs.append(logits.log_softmax(1)[range(12), output.token_ids].cpu() - exact.logprobs)
        return torch.cat(ours).norm() / torch.cat(theirs).norm()

    assert error_over_hfs() < 1.25
    faults.coarse_logits(monkeypatch)
    assert error_over_hfs() > 1.25


def test_a_wrong_score_is_never_equal(monkeypatch):
    class Mine(BeamHF):
        def _divisor(self, length, penalty):
            return super()._divisor(length + 1, penalty)

    assert verdicts(shared(), Mine(3)) == {"different": 10}
    step = BeamLegacy.step_batch
    monkeypatch.setattr(BeamLegacy, "step_batch", lambda s, r: dataclasses.replace(b := step(s, r), score=b.score - 1))
    assert verdicts(shared(), BeamLegacy(3)) == {"fault": 10}


def test_a_strategy_that_hf_lacks_may_differ_from_its_nearest():
    assert Parity(shared(), BeamLegacy(4, 2), OPTIONS).reference == BeamHF(4, 0.0, num_return_sequences=2)
    assert set(verdicts(shared(), BeamLegacy(4, 4))) == {"equal", "different"}


def test_hfs_outputs_are_shared_only_among_equal_settings_and_still_show_a_fault(monkeypatch):
    calls, known, generate = [], {}, HF.generate
    monkeypatch.setattr(HF, "generate", lambda *args, **more: calls.append(1) or generate(*args, **more))
    for strategy in (BeamHF(3, 0.0), BeamLegacy(3), BeamHF(3, 0.0)):
        assert not verdicts(shared(), strategy, known=known)["fault"]
    assert len(calls) == 10
    other = dataclasses.replace(OPTIONS, no_repeat_ngram_size=1)
    assert (
        verdicts(shared(), Greedy(), known=known) == verdicts(shared(), Greedy(), other, known=known) == {"equal": 10}
    )
    faults.second_best(monkeypatch)
    assert all(check.margin > check.allowed for check in checks(shared(), Greedy(), known=known))


@pytest.mark.parametrize(("gap", "verdict"), [(2e-6, "near_tie"), (1e-3, "fault")])
@pytest.mark.parametrize(
    ("strategy", "first"),
    [
        (Sampling(n=32, top_k=2), lambda d: [0.4, 0.25 - d, 0.25 + d, 0.1]),
        (Sampling(n=32, top_p=0.5), lambda d: [0.5 - d, 0.1 + d, 0.4, 0.0]),
    ],
)
def test_a_token_beyond_hfs_cut_is_excused_only_within_rounding(strategy, first, gap, verdict, monkeypatch):
    """The engine's model keeps token 2, and the reference just cuts it."""
    monkeypatch.setattr(Parity, "_wrong_score", lambda *_: None)
    ours, theirs = (table_model(4, {(0, ...): first(d)}) for d in (gap, -gap))
    (check,) = checks(ours, strategy, Options(1), [[0]], reference=theirs)
    assert check.verdict == verdict
    assert "the token 2 at step 1" in check.reason


def test_right_draws_have_uniform_p_values_also_among_equally_likely_tokens():
    rng, logits = np.random.default_rng(1), torch.tensor([0.3, 0.05, 0.3, 0.3, 0.05]).log()
    each = list(sampling_test.draws(lambda path, scores: scores, range(5), logits.repeat(5, 1)))
    assert [draw.before for draw in each] == pytest.approx([0, 0.9, 0.3, 0.6, 0.95])

    def p_value(probabilities):
        return sampling_test.p_value(
            [each[token] for token in rng.choice(5, sampling_test.FEWEST_DRAWS, p=probabilities)]
        )

    right = np.array([p_value([0.3, 0.05, 0.3, 0.3, 0.05]) for _ in range(300)])
    assert right.min() > sampling_test.LEVEL
    assert 0.4 < (right < 0.5).mean() < 0.6
    assert p_value([0.6, 0.05, 0.3, 0.0, 0.05]) < sampling_test.LEVEL


def test_certain_tokens_neither_count_as_draws_nor_hide_a_wrong_share():
    even, certain = sampling_test.draws(
        lambda path, scores: scores, [0, 0], torch.tensor([[0.5, 0.5], [1.0, 0.0]]).log()
    )
    sample = [even] * 200 + [certain] * 20_000
    assert sampling_test.effective(sample) == 200
    assert sampling_test.p_value(sample) < sampling_test.LEVEL
