import dataclasses
import functools
import itertools
import random
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from decodelab import BeamHF, Drafter, Engine, Greedy, NgramDrafter, Processor, Request, Rows, Sampling, Speculative
from decodelab.decoding import rejection
from decodelab.kernels.backend import TORCH
from tests.models import (
    DEVICE,
    VOCAB,
    blurred,
    byte_tokenizer,
    save_text_model,
    scripted_model,
    shared,
    table_model,
    tiny,
)
from tests.references import assert_right, assert_same, close, next_logprobs, random_options, random_prompt
from tests.statistics import p_value
from tests.sweeps import sweep

SHAPES = {"chain": {}, "tree": {"branching": [3, 2]}, "adaptive tree": {"branching": [2], "adaptive": True}}
PROCESSORS = {
    "repetition_penalty": 1.3,
    "no_repeat_ngram_size": 4,
    "bad_words_ids": [[3], [4, 5], [7, 7, 1]],
    "sequence_bias": [[[6, 8], 2.0]],
    "forced_eos_token_id": 2,
}


@functools.cache
def draft_for(kind, family="llama"):
    return "ngram" if kind == "ngram" else blurred(shared(family))


@dataclass(frozen=True)
class Script(Drafter):
    """Proposes tokens[i] as an output's token i, right or wrong."""

    tokens: tuple

    def guess(self, nodes, count):
        script = torch.tensor([*self.tokens, -1], device=nodes.length.device)
        return script[nodes.length.clamp(max=len(self.tokens))][..., None]


def total(results, name):
    return sum(output.extras[name] for result in results for output in result.outputs)


@functools.cache
def plain_batches():
    """Requests, their options, and plain greedy's results."""
    rng, engine, batches = random.Random(0), Engine(shared(), block_size=4), []
    for batch, options in (1, {}), (3, PROCESSORS), (16, {}), (7, {**PROCESSORS, "frequency_penalty": 0.4}):
        requests = [Request(random_prompt(rng), **random_options(rng)) for _ in range(batch)]
        batches.append((requests, options, plain := engine.generate(requests, Greedy(), **options)))
        if batch < 4:
            assert_right(shared(), Request(requests[0].prompt, Greedy(), **requests[0].options, **options), plain[0])
    return batches


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["model", "ngram"])
def test_greedy_speculation_gives_plain_greedys_tokens(kind, shape, pace):
    engine, accepted, proposed = Engine(shared(), block_size=4), 0, 0
    for requests, options, plain in plain_batches():
        results = engine.generate(requests, Speculative(draft_for(kind), 3, **SHAPES[shape]), **options)
        assert_same(results, plain)
        accepted, proposed = accepted + total(results, "accepted"), proposed + total(results, "proposed")
    assert 5 < accepted < proposed


@pytest.mark.parametrize(
    ("family", "draft"), [("gemma2", "gemma2"), ("mistral", "gpt2"), ("t5", "t5"), ("gpt2", "deepseek_v32")]
)
def test_either_model_may_have_windows_an_encoder_or_an_indexer(family, draft, pace):
    engine, prompts = Engine(shared(family), block_size=2), [[1, 2, 3] * 6, [5]]
    results = engine.generate(prompts, Speculative(draft_for("model", draft), 3, branching=[2]), max_new_tokens=24)
    assert_same(results, engine.generate(prompts, Greedy(), max_new_tokens=24))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("base", [Greedy(), Sampling(n=2, temperature=0.7, top_k=6)], ids=["greedy", "sampling"])
def test_a_model_that_drafts_for_itself_is_always_right(family, base, pace):
    """So the draft's own cache holds the right keys, and its processors are the target's."""
    engine, strategy = Engine(shared(family), block_size=2), Speculative(shared(family), 4, base)
    results = engine.generate([[1, 2, 3] * 4, [7]], strategy, max_new_tokens=31, seed=0, **PROCESSORS)
    for output in (output for result in results for output in result.outputs):
        by_position = {"proposed_by_position": [6] * 4, "accepted_by_position": [6] * 4}
        assert output.extras == {"passes": 7, "proposed": 24, "accepted": 24, **by_position}
    assert [result.stats.steps for result in results] == [7, 7]


def test_rejected_slots_are_used_again_in_both_caches():
    engine = Engine(shared(), block_size=1)
    (result,) = engine.generate([[1]], Speculative(shared(seed=5), 4, branching=[3]), max_new_tokens=60)
    assert result.outputs[0].extras["proposed"] > 400
    (draft,) = engine._core.companions.runners
    assert max(engine.stats.peak_cache_tokens, draft.cache.pools[0].blocks.peak) <= 60 + 2 * 13 + 1


def test_it_shares_a_batch_with_other_strategies_and_other_drafts(pace):
    kinds = [
        Speculative(draft_for("model")),
        BeamHF(3),
        Speculative("ngram", 2),
        Sampling(n=2),
        Speculative(shared("gpt2")),
    ]
    requests = [Request([i + 1, 2] * 4, kind, id=str(i), max_new_tokens=9 + i) for i, kind in enumerate(kinds)]
    engine = Engine(shared())
    assert_same(engine.generate(requests, seed=0), [engine.generate(request, seed=0)[0] for request in requests])


def sequence_probabilities(model, prompt, length, eos, temperature, top_k, banned):
    """By enumeration, with the processors written out."""
    found, paths = {}, {(): 1.0}
    for _ in range(length):
        longer = {}
        for path, mass in paths.items():
            scores = torch.tensor(next_logprobs(model, prompt, path)) / temperature
            scores[[last for first, last in banned if first == [*prompt, *path][-1]]] = -torch.inf
            scores[scores < scores.topk(top_k).values[-1]] = -torch.inf
            for token, share in enumerate(scores.softmax(0).tolist()):
                (found if token == eos else longer)[(*path, token)] = mass * share
        paths = {path: mass for path, mass in longer.items() if mass}
    return found | paths


@functools.cache
def small_case():
    model, poor = (
        tiny(vocab_size=5, seed=seed, initializer_range=0.2, hidden_size=16, num_hidden_layers=1) for seed in (0, 1)
    )
    return model, poor, sequence_probabilities(model, [1, 2, 1, 3], 4, 0, 0.9, 4, [(2, 3)])


def fit(draft, hundreds=30, **shape):
    model, _, exact = small_case()
    strategy = Speculative(draft, 2, Sampling(n=100, temperature=0.9, top_k=4), **shape)
    options = {"max_new_tokens": 4, "eos_token_id": 0, "bad_words_ids": [[2, 3]], "seed": 0}
    results = Engine(model).generate([[1, 2, 1, 3]] * hundreds, strategy, **options)
    counts = Counter(tuple(output.token_ids) for result in results for output in result.outputs)
    assert counts.keys() <= exact.keys()
    assert 0.1 < total(results, "accepted") / total(results, "passes") < 0.9
    return p_value([counts[path] for path in exact], list(exact.values()))


@pytest.mark.parametrize("shape", sweep(SHAPES, quick=["chain", "tree"]))
def test_sampled_speculation_has_the_targets_distribution(shape):
    assert fit(small_case()[1], **SHAPES[shape]) > 0.001


def test_so_has_it_with_a_tree_of_ngrams():
    assert fit("ngram", branching=[2]) > 0.001


@pytest.mark.parametrize("shape", sweep(SHAPES, quick=["tree"]))
@pytest.mark.parametrize("temperature", [1e-4, 1e-40])
def test_sampling_so_cold_that_the_drafts_later_choices_underflow_is_greedy(temperature, shape, pace):
    engine, prompts = Engine(shared()), [[token, 2, 3] for token in range(4)]
    strategy = Speculative(shared(seed=5), 3, Sampling(temperature=temperature), **SHAPES[shape])
    assert_same(engine.generate(prompts, strategy, seed=0), engine.generate(prompts, Greedy()))


def test_a_score_that_the_temperature_would_overflow_still_wins(pace):
    options = {"sequence_bias": [[[6], 3e38], [[7], 2.9e38]], "max_new_tokens": 5, "seed": 0}
    (result,) = Engine(shared()).generate(
        [[1, 2]], Speculative(shared(seed=5), 2, Sampling(temperature=0.7)), **options
    )
    assert [output.token_ids for output in result.outputs] == [[6] * 5]


def test_no_noise_drafts_twice_in_a_tree_whose_depths_branch_differently(monkeypatch):
    keys, draw = [], Rows.draw

    def noting(nodes, parent, *args, **given):
        if given["purpose"] == rejection._DRAFT:
            keys.extend(torch.stack([given["seed"], nodes.length, given["lane"]], 2)[nodes.live].tolist())
        return draw(nodes, parent, *args, **given)

    monkeypatch.setattr(Rows, "draw", noting)
    monkeypatch.setattr(Speculative, "capturable", False)
    strategy = Speculative(shared(seed=5), 4, Sampling(n=2), branching=[3, 2])
    Engine(shared()).generate([[1, 2]], strategy, max_new_tokens=24, seed=0)
    assert len(set(map(tuple, keys))) == len(keys) > 100


@pytest.mark.parametrize("shape", sweep(["chain", "tree"], quick=["chain"]))
@pytest.mark.parametrize("rule", [lambda u, p, q: u < p, lambda u, p, q: u * q < 1.5 * p], ids=["without q", "lenient"])
def test_that_test_rejects_a_faulty_acceptance_rule(rule, shape, monkeypatch):
    """Even on half the samples."""
    monkeypatch.setattr(rejection, "accepts", rule)
    assert fit(small_case()[1], 15, **SHAPES[shape]) < 1e-6


@dataclass(frozen=True)
class Likeliest(Drafter):
    def guess(self, nodes, count):
        return torch.zeros_like(nodes.length)[..., None]


@dataclass(frozen=True)
class Biased(Drafter):
    def scores(self, nodes):
        return torch.tensor([0.6, 0.4], device=DEVICE).log().expand(*nodes.length.shape, 2)


@pytest.mark.parametrize(("drafter", "acceptance"), [(Biased(), 0.9), (Likeliest(), 0.5)])
def test_acceptance_uses_the_distribution_that_the_proposal_came_from(drafter, acceptance):
    strategy = Speculative(drafter, 1, Sampling(n=200))
    results = Engine(table_model(2, {})).generate([[0]] * 10, strategy, max_new_tokens=11, seed=0)
    tokens = Counter(token for result in results for output in result.outputs for token in output.token_ids[1:])
    assert tokens.total() == 20_000
    assert p_value([tokens[0], tokens[1]], [0.5, 0.5]) > 0.001
    assert total(results, "accepted") / total(results, "proposed") == pytest.approx(acceptance, abs=0.02)


def test_sample_i_is_the_lone_sample_of_seed_plus_i(pace):
    def samples(draft, n, seed):
        strategy = Speculative(draft, 3, Sampling(n=n, seed=seed, top_p=0.95), branching=[2])
        return [output.token_ids for output in engine.generate([[1, 2, 1]], strategy, eos_token_id=4)[0].outputs]

    engine, draft = Engine(shared()), draft_for("model")
    assert samples(draft, 3, 7) == [samples(draft, 1, seed)[0] for seed in (7, 8, 9)]
    plain = engine.generate([[1, 2, 1]], Sampling(n=3, seed=7, top_p=0.95), eos_token_id=4)[0]
    assert samples("ngram", 3, 7) == [output.token_ids for output in plain.outputs]


@pytest.mark.parametrize(
    ("script", "ban", "accepted"),
    [([4, 5, 6, 7], [4, 5, 6], [1, 0]), ([4, 5, 5, 7], [4, 4, 5], [1, 1])],
    ids=["completed inside the draft", "not completed"],
)
def test_each_draft_position_gets_its_own_bans(script, ban, accepted, triton, monkeypatch):
    monkeypatch.setattr(
        "decodelab.kernels.backend.choose", lambda device: dataclasses.replace(TORCH, bias_words=triton.bias_words)
    )
    engine, options = Engine(scripted_model(script)), {"max_new_tokens": 3, "bad_words_ids": [ban]}
    (result,) = engine.generate([[0]], Speculative(Script(tuple(script)), 2), **options)
    assert_same([result], engine.generate([[0]], Greedy(), **options))
    assert result.outputs[0].extras["accepted_by_position"] == accepted


@pytest.mark.parametrize("base", [Greedy(), Sampling(top_k=1)], ids=["greedy", "sampling"])
@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop_strings": "bc"}, "a", "stop"),
        ({"eos_token_id": byte_tokenizer().encode("c")}, "abc", "eos"),
        ({"max_new_tokens": 3}, "abc", "length"),
        ({"stopping_criteria": lambda ids, _: ids.shape[1] == 4}, "abc", "stop"),
    ],
    ids=["string", "eos", "limit", "criterion"],
)
def test_nothing_follows_a_stop_on_the_second_of_four_accepted_tokens(options, text, reason, base):
    tokenizer = byte_tokenizer()
    script = tokenizer.encode("abcdefgh")
    engine = Engine(scripted_model(script, len(tokenizer)), tokenizer)
    events = list(engine.stream([[1]], Speculative(Script(tuple(script)), 4, base), **options))
    (output,) = events[-1].result.outputs
    assert (output.token_ids, output.text, output.finish_reason) == (script[:3], text, reason)
    assert (output.extras["passes"], output.extras["accepted"]) == (2, 2)
    assert "".join(event.text for event in events) == text


def test_a_stream_gets_each_rounds_settled_tokens(pace):
    strategy = Speculative(draft_for("model"), 3, Sampling(n=3), branching=[2])
    events = list(Engine(shared()).stream([[1, 2]], strategy, seed=0, eos_token_id=5))
    for output in events[-1].result.outputs:
        pieces = [event.token_ids for event in events if event.index == output.index]
        assert list(itertools.chain(*pieces)) == output.token_ids
        assert len(pieces) == output.extras["passes"]
    assert max(len(event.token_ids) for event in events) > 1


def test_the_trace_tells_which_tokens_came_from_the_draft(pace):
    engine = Engine(scripted_model([1, 2, 3, 4, 5, 6, 7]))
    (result,) = engine.generate([[0]], Speculative(Script((0, 2, 3, 0, 5, 6, 7)), 3), max_new_tokens=7, trace=True)
    (path,) = result.trace.paths
    assert result.trace.token[path].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert result.trace.notes["drafted"][path].tolist() == [0, 1, 1, 0, 1, 1, 1]
    assert result.outputs[0].extras["accepted_by_position"] == [2, 2, 1]


@pytest.mark.parametrize("of", ["raw", "processed"])
@pytest.mark.parametrize("base", [Greedy(), Sampling(temperature=0.0)], ids=["greedy", "sampling"])
def test_details_are_plain_decodings(base, of):
    engine, options = Engine(shared()), {"logprobs": 2, "logprobs_of": of, "repetition_penalty": 1.5, "seed": 0}
    ours, plain = (
        engine.generate([[1, 2]], s, **options)[0].outputs[0] for s in (Speculative(draft_for("model"), 3, base), base)
    )
    assert ours.extras["accepted"]
    for one, other in zip(ours.details, plain.details, strict=True):
        assert (one.rank, [token for token, _ in one.top]) == (other.rank, [token for token, _ in other.top])
        assert [one.logprob, one.entropy] == close([other.logprob, other.entropy])


def test_a_grammar_never_sees_a_guess_that_it_has_banned():
    class Ascending(Processor):
        def start(self, prompt_ids):
            return 0

        def advance(self, state, token):
            assert token in (state + 1, state + 2)
            return token

        def __call__(self, states, scores):
            step = torch.arange(VOCAB, device=DEVICE) - torch.tensor(states, device=DEVICE)[:, None]
            return scores.where((step == 1) | (step == 2), -torch.inf)

    engine, options = Engine(shared()), {"logits_processor": Ascending(), "max_new_tokens": 8}
    prompts = [[1, 9, 2, 4, 0, 3, 5, 6, 1]]
    for draft in ("ngram", draft_for("model")):
        assert_same(
            engine.generate(prompts, Speculative(draft), **options), engine.generate(prompts, Greedy(), **options)
        )


def test_a_request_with_every_token_banned_fails_alone():
    bans = [[first, second] for first in range(VOCAB) for second in range(VOCAB)]
    requests = [Request([1], bad_words_ids=bans, bad_words_scope="output"), Request([1])]
    for base in (Greedy(), Sampling()):
        failed, healthy = Engine(shared()).generate(requests, Speculative(draft_for("model"), 2, base))
        assert "banned" in failed.error
        assert len(healthy.outputs[0].token_ids) == 20


def test_ngrams_take_the_longest_match_then_the_latest():
    def proposals(prompt, drafter):
        strategy = Speculative(drafter, 1, branching=[3])
        trace = (
            Engine(table_model(8, {}, [0.3] + [0.1] * 7))
            .generate([prompt], strategy, max_new_tokens=3, trace=True)[0]
            .trace
        )
        return trace.token[trace.step == 0][1:].tolist()

    prompt = [1, 0, 2, 0, 3, 0, 4, 0, 4, 1]  # the model goes on with 0
    assert proposals(prompt, NgramDrafter()) == [2, 4, 3]
    assert proposals(prompt, NgramDrafter(max_size=1)) == [4, 3, 2]
    assert proposals(prompt, NgramDrafter(min_size=2)) == [2]


def test_an_adaptive_draft_grows_while_it_is_right_and_shrinks_when_it_is_wrong():
    script = [1, 2, 3, 4] * 10
    strategies = [Speculative(Script(tuple(tokens)), 8, adaptive=True) for tokens in (script, [7] * 40)]
    right, wrong = Engine(scripted_model(script)).generate([Request([0], s, max_new_tokens=40) for s in strategies])
    assert right.outputs[0].extras["passes"] <= 7
    assert wrong.outputs[0].extras["proposed"] <= 41


def test_an_adaptive_draft_starts_at_two_and_goes_back_to_the_depth_that_failed():
    script = [1, 2, 3, 4] * 4
    guesses = (*script[:6], 7, *script[7:])  # the third of the second draft is wrong
    (result,) = Engine(scripted_model(script)).generate(
        [[0]], Speculative(Script(guesses), 8, adaptive=True), max_new_tokens=11
    )
    assert result.outputs[0].extras["proposed_by_position"] == [3, 3, 2, 1, 0, 0, 0, 0]  # depths of 2, 4 and 3


def test_a_drafters_model_may_be_a_field():
    @dataclass(frozen=True)
    class Mine(Drafter):
        model: object
        temperature: float

        def scores(self, nodes):
            return nodes.logits / self.temperature

    (result,) = Engine(shared()).generate([[1, 2]], Speculative(Mine(shared(), 2.0), 3), max_new_tokens=9)
    assert result.outputs[0].extras["passes"] == 3


@pytest.mark.parametrize(("target", "draft"), [(19, 24), (24, 19)])
def test_vocabularies_may_differ_by_padding(target, draft, pace):
    engine, prompts = Engine(shared(vocab_size=target), block_size=2), [[1, target - 1, 2, target - 1]]
    assert_same(engine.generate(prompts, Speculative(shared(vocab_size=draft))), engine.generate(prompts, Greedy()))
    (result,) = engine.generate(prompts, Speculative(shared(vocab_size=draft), 2, Sampling(n=8)), seed=0)
    assert 18 <= max(token for output in result.outputs for token in output.token_ids) < target


def test_a_draft_with_another_tokenizer_is_refused(tmp_path):
    engine = Engine.from_pretrained(save_text_model(tmp_path / "target"))
    assert engine.generate(["Hi"], Speculative(tmp_path / "target"))[0].error is None
    other = save_text_model(tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"a":', '"aa":'))
    for draft in (str(other), Engine.from_pretrained(other).model):
        with pytest.raises(ValueError, match=r"draft model has another tokenizer: its id \d+ is 'aa'.*'a'"):
            engine.generate(["Hi"], Speculative(draft))
    with pytest.raises(ValueError, match="another tokenizer: its vocabulary has 19 tokens and the main model's 257"):
        engine.generate(["Hi"], Speculative(shared()))


def test_an_output_that_reaches_the_drafts_context_fails_rather_than_differ_from_the_bases():
    long, short = Engine(shared()).generate([[1] * 20, [1]], Speculative(tiny(max_position_embeddings=30)))
    assert "has reached the draft model's context of 30" in long.error
    assert short.error is None


def test_a_change_of_the_drafts_weights_is_noticed():
    draft, engine = tiny(seed=3), Engine(shared(), block_size=2)
    acceptance = []
    for _ in range(2):
        extras = engine.generate([[1, 2, 3] * 4], Speculative(draft))[0].outputs[0].extras
        acceptance.append(extras["accepted"] / extras["proposed"])
        draft.load_state_dict(shared().state_dict())
    assert acceptance[0] < 0.5 < acceptance[1] == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"draft": 3}, TypeError, "draft must be a model"),
        ({"num_draft_tokens": 0}, ValueError, "num_draft_tokens must be an integer from 1 to 64"),
        ({"base": BeamHF()}, TypeError, "base must be Greedy"),
        ({"branching": [2] * 5}, ValueError, "at most num_draft_tokens"),
        ({"branching": [0]}, ValueError, "each of branching"),
        ({"branching": [40, 40]}, ValueError, "the limit is 1024"),
        ({"adaptive": "yes"}, TypeError, "adaptive must be True or False"),
        ({"draft": Script((1,)), "branching": [2]}, ValueError, r"Script.guess must return .* \[1, 1, 2\]"),
        ({"draft": Drafter()}, NotImplementedError, "Drafter must define scores"),
        ({"draft": shared("t5")}, ValueError, "both be encoder-decoders, or neither"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        Engine(shared()).generate([[1]], Speculative(**arguments))


def test_a_guess_outside_the_vocabulary_is_no_guess():
    class Wild(Drafter):
        def guess(self, rows, count):
            return rows.length.new_full((*rows.length.shape, count), VOCAB)

    plain, drafted = Engine(shared()).generate([Request([1, 2], Greedy()), Request([1, 2], Speculative(Wild()))])
    assert drafted.outputs[0].token_ids == plain.outputs[0].token_ids


def test_a_processor_may_lift_a_ban_on_a_guess():
    options = {
        "prefix_allowed_tokens_fn": lambda *_: [5],
        "logits_processor": [lambda ids, scores: scores.index_fill(1, ids.new_tensor([3]), 99.0)],
    }
    (result,) = Engine(shared()).generate([[3, 3, 3, 3]], Speculative("ngram"), max_new_tokens=6, **options)
    assert result.outputs[0].token_ids == [3] * 6
