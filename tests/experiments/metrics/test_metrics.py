import itertools
import random
from fractions import Fraction
from statistics import fmean

import pytest
import sacrebleu
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from decodelab import Greedy, Speculative
from decodelab.experiments.metrics import last_number, normalised, pattern
from decodelab.experiments.metrics.cost import model_size
from tests.models import tiny
from tests.scored_runs import line, save, target


@pytest.fixture
def score(tmp_path):
    def scored(metric, *cases, whole=False):
        """A case is a line's texts and references."""
        result = save(tmp_path, [line(*case, id=id) for id, case in enumerate(cases)], {"m": metric})["m"]
        return result if whole else result["value"]

    return scored


def sentences(seed, count=30):
    draw = random.Random(seed)
    return [
        " ".join(draw.choices(["der", "Hund", "läuft,", "Über", "3.5"], k=draw.randint(0, 12))) for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("name", "peer", "arguments"),
    [
        ("Bleu", sacrebleu.BLEU, {}),
        ("Bleu", sacrebleu.BLEU, {"tokenize": "char", "lowercase": True, "smooth_method": "add-k"}),
        ("ChrF", sacrebleu.CHRF, {}),
        ("ChrF", sacrebleu.CHRF, {"word_order": 2}),
    ],
)
@pytest.mark.parametrize("references", ["one", "two", "varying"])
def test_bleu_and_chrf_are_sacrebleus_with_its_signature(score, name, peer, arguments, references):
    texts, streams = sentences(0), [sentences(1)] + [sentences(2)] * (references != "one")
    if references == "varying":
        streams[1][4] = None
    cases = [(text, [one for one in row if one is not None]) for text, *row in zip(texts, *streams, strict=True)]
    ours, theirs = score(target(name, **arguments), *cases, whole=True), peer(**arguments)
    assert ours["value"] == pytest.approx(theirs.corpus_score(texts, streams).score, abs=1e-9)
    assert ours["signature"] == str(theirs.get_signature())


def test_bleus_interval_is_as_wide_as_sacrebleus_own(score):
    texts, references = sentences(0, 200), sentences(1, 200)
    ours = score(target("Bleu"), *zip(texts, references, strict=True), whole=True)
    theirs = sacrebleu.BLEU().corpus_score(texts, [references], n_bootstrap=1000)
    assert (ours["high"] - ours["low"]) / 2 == pytest.approx(theirs._ci, rel=0.1)


def test_a_failed_prompt_counts_as_an_empty_output_against_references_and_is_otherwise_left_out(score):
    text = "one two three four five"
    assert score(target("Bleu"), (text, text), ([], text)) == pytest.approx(
        sacrebleu.corpus_bleu([text, ""], [[text] * 2]).score
    )
    assert score(target("PassAtK", k=1), ("7", "7"), ([], "7")) == 0.5
    assert score(target("Length"), (text,), ([],)) == 5


def test_rouge_takes_the_best_reference_and_leaves_out_one_without_words(score):
    case = ("the cats sat down", ["nothing", "the cat lay down"])
    assert score(target("Rouge", variant="rouge1"), case) == pytest.approx(75)
    assert score(target("Rouge", variant="rouge1", stem=False), case) == pytest.approx(50)
    assert score(target("Rouge", variant="rouge2"), case) == pytest.approx(100 / 3)
    assert score(target("Rouge", variant="rougeL"), ("down sat cats", "cats sat down")) == pytest.approx(100 / 3)
    assert score(target("Rouge"), ("?", "?")) is None


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2,125", 2125),
        ("It costs $2,125.00.", 2125),
        ("1,234,567 in all", 1234567),
        ("16 - 3 = <<16-3=13>>13\n#### 18", 18),
        ("#### -1,200\n\nQuestion 2: 7 ducks", -1200),
        ("#### Step 1\nSo 42.", 42),
        ("It is -3", -3),
        ("It is \u22123.5", Fraction(-7, 2)),
        ("a loss of -$40", -40),
        ("pages 10-12", "10-12"),
        ("COVID-19", 19),
        ("(5)-2", "(5)-2"),
        ("1,2,3", "1,2,3"),
        ("12,3456", "12,3456"),
        ("about .5", Fraction(1, 2)),
        ("It ends.5", 5),
        ("3/4 of it", Fraction(3, 4)),
        ("1/0", r"\frac{1}{0}"),
        ("**50%**", 50),
        ("12345678901234567891", 12345678901234567891),
        ("no idea", None),
        ("", None),
        pytest.param("9" * 5000, None, id="a loop of digits"),
    ],
)
def test_the_last_number_is_read_as_people_write_it(text, number):
    assert last_number(text) == number


def test_the_other_extractors():
    assert [normalised(text) for text in ["  The Eiffel  Tower!", "(A)", "?"]] == ["eiffel tower", "a", None]
    assert normalised("3.5, -5, 1/2 or 2,125.") == "3.5 -5 1/2 or 2125"
    assert [pattern(text, r"\(([A-D])\)") for text in ["not (A) but (C)", "none"]] == ["C", None]
    assert pattern("yes or no", "yes|no") == "no"


def test_match_takes_any_reference_and_an_extractor_with_its_arguments(score):
    assert score(target("Match"), (["2125", "1"], "#### 2,125"), (["none", "3"], "3"), ("4", ["5", "4.0"])) == 2 / 3
    assert score(target("Match", extract=target("pattern", regex="[A-D]")), ("B, so C", "C"), ("A", "D")) == 0.5
    assert score(target("Match"), ("no number", "nor here")) is None


def test_the_majority_is_of_answers_not_texts_and_a_tie_goes_to_the_earliest(score):
    case = (["1", "?", "?", "?", "2,125", "so 2125.0"], "2125")
    assert [score(target("Majority", k=k), case) for k in (None, 5, 1, 7)] == [1, 0, 0, None]
    assert score(target("Majority"), (["?"], "1")) == 0


@pytest.mark.parametrize("k", range(1, 7))
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_right_answer(score, k):
    texts = ["1", "7", "?", "2", "7", "3"]
    expected = fmean("7" in subset for subset in itertools.combinations(texts, k))
    assert score(target("PassAtK", k=k), (texts, "7")) == pytest.approx(expected)


def test_diversity(score):
    assert score(target("Distinct", n=1), (["a b a", "b c"],)) == 3 / 5
    assert score(target("Distinct", n=2), (["a b a", "a b"],)) == 2 / 3  # no pair spans two outputs
    assert score(target("Repetition", n=2), ("a b a b a",), ("a",)) == 0.25
    texts = ["a b c d e", "a b c d x", "y b c"]
    each = [sacrebleu.sentence_bleu(text, [other for other in texts if other != text]).score for text in texts]
    assert score(target("SelfBleu"), (texts,)) == pytest.approx(fmean(each))
    assert score(target("SelfBleu", samples=2), (["a b", "a b", "c d"],)) == pytest.approx(100)
    assert score(target("SelfBleu"), ("alone",)) is None


def test_what_is_read_off_the_first_output(score):
    cases = [(["ab cd ef...", "x"],), ([" \n", "x"],), ("g",), ("h...",)]
    names = ["Length", "Empty", "CutOff", "LogProb"]
    assert [score(target(name), *cases) for name in names] == [5 / 4, 1 / 4, 2 / 4, -18 / 4]
    assert score(target("LogProb", per_token=True), *cases) == -16 / 5


def test_costs(score):
    names = ["RowsComputed", "TokensForwarded", "Flops", "Seconds"]
    assert [score(target(name), ("a",), ("b",)) for name in names] == [5, 2 + 5, 2 * (2 * 10 + 5 * 100), 2.5]
    assert score(target("Seconds"), *[("a",)] * 20, whole=True)["low"] is None


def test_costs_are_the_requests_own_compute_and_an_older_runs_estimate_says_so(tmp_path):
    metrics = {name: target(name) for name in ("RowsComputed", "TokensForwarded", "Flops")}
    lines = [line("a")]
    assert all("estimated" in one["signature"] for one in save(tmp_path / "old", lines, metrics).values())
    lines[0]["stats"]["compute"] = {"rows": 7, "tokens": 11, "flops": 13}
    found = [(one["value"], one["signature"]) for one in save(tmp_path / "new", lines, metrics).values()]
    assert found == [(7, None), (11, None), (13, None)]


def matmul_flops(work):
    """As torch counts them, without attention's batched products."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        work()
    return sum(n for op, n in counter.get_flop_counts()["Global"].items() if str(op) in ("aten.mm", "aten.addmm"))


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2_moe", "mixtral"])
def test_a_decoders_size_gives_the_flops_that_torch_counts(family):
    model = tiny(family).cpu()
    model.set_experts_implementation("eager")
    size = model_size(model, Greedy())
    counted = matmul_flops(lambda: model(torch.arange(7)[None], logits_to_keep=1))
    assert counted == 2 * (6 * size["prompt_weights"] + size["row_weights"])


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoders_size_gives_the_flops_that_torch_counts(family):
    shape = {"d_kv": 4, "d_ff": 8, "num_layers": 2} if family == "t5" else {"encoder_layers": 1, "decoder_layers": 2}
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(family, vocab_size=19, d_model=16, **shape))
    size = model_size(model, Greedy())
    counted = matmul_flops(lambda: model(torch.arange(7)[None], decoder_input_ids=torch.arange(3)[None]))
    assert counted == 2 * (7 * size["prompt_weights"] + 3 * size["row_weights"])


def test_a_draft_model_counts_too_whether_held_or_named(model_folder):
    model, draft = tiny(), AutoModelForCausalLM.from_pretrained(model_folder)
    alone = [model_size(one, Speculative("ngram"))["row_weights"] for one in (model, draft)]
    for given in (draft, str(model_folder)):
        assert model_size(model, Speculative(given))["row_weights"] == sum(alone) > alone[0]


def test_speculations_ratios_are_of_totals(tmp_path):
    lines = [line("a b c d e f", id=0), line("a b", id=1)]
    for one, counts in zip(lines, [(6, 4, 2), (2, 0, 2)], strict=True):
        one["outputs"][0]["extras"] = dict(zip(("proposed", "accepted", "passes"), counts, strict=True))
    scores = save(tmp_path, lines, {"accepted": target("Acceptance"), "gain": target("TokensPerPass")})
    assert (scores["accepted"]["value"], scores["gain"]["value"]) == (4 / 8, 8 / 4)
