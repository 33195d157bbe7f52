import itertools
import time
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodelab import MajorityVote, Output
from decodelab.experiments.metrics import last_number
from tests.scored_runs import line, save, target

# The texts of one line have the same answer, and those of different lines do not.
FORMS = [
    [r"\frac{1}{4}", r"\dfrac14", r"\tfrac 1 4", r"\frac{1}4", "1/4", "0.25", ".25", r"\frac{2}{8}", "¼", r"x=\frac14"],
    [r"\frac{3}{4}", "3/4", r"\frac{3}{4}\text{ cup}"],
    [r"-\frac{3}{4}", r"\frac{-3}{4}", "\u22123/4", "-0.75"],
    [r"1\frac{1}{4}", "1 1/4", "5/4", "1¼"],
    ["4", "4.0", r"\text{4}", r"\mathbf{4}", r"4^\circ", r"4^{\circ}", "4°", r"4\%", r"\$4", r"4\,\text{cm}^2", "2^2"],
    ["7200", "7,200", "7{,}200", r"7,\!200", r"7\,200", r"\$7{,}200.00", r"7.2\times10^{3}", "7.2e3"],
    ["200", "200 tbsp", "200 sq ft"],
    ["2", "x = 2", "x_1=2", "f(3) = 2", "1 + 1 = 2", r"2\text{ km/h}", r"2 \mathrm{~m}"],
    ["2000000", r"2\text{ million}", "2 million"],
    ["-2", "\u22122", r"-\$2"],
    [r"\sqrt{2}", r"\sqrt2", "√2", "sqrt(2)"],
    [r"\sqrt[3]{2}"],
    [r"3\sqrt{2}", r"3 \sqrt 2", "3√2"],
    [r"\frac{\sqrt{3}}{2}", r"\dfrac{\sqrt3}2", r"\sqrt{3}/2"],
    [r"2\pi", r"2 \pi", "2π", r"2\pi\text{ cm}"],
    [r"\pi", "π"],
    [r"\frac{\pi}{2}", r"\pi/2"],
    ["2^{10}", "2^10", "2¹⁰", "1024"],
    ["10"],
    ["x^2", "x^{2}", "x²"],
    ["2x"],
    ["2x^2", "2 x^2"],
    ["2abc"],
    ["4rst"],
    ["4abx"],
    ["2an"],
    ["2st"],
    [r"\frac{1}{4}at"],
    [r"\frac{1}{4}lwh"],
    ["21", "21st", "21km", "21mph", "21 hrs", "21days", r"21^{\text{st}}", r"21\text{ cm^2}"],
    [r"-\frac{\pi}{6}", r"\frac{-\pi}{6}", r"-\pi/6"],
    [r"\frac{-\pi+1}{6}"],
    [r"-\frac{\pi+1}{6}"],
    [r"(3, \frac{\pi}{2})", r"(3, \pi/2)"],
    [r"(2, \infty)", r"(2, +\infty)"],
    [r"\binom{5}{2}", r"\dbinom{5}{2}"],
    [r"\begin{pmatrix} \frac13 \\ 2 \end{pmatrix}", r"\begin{bmatrix} 1/3 \\ 2 \end{bmatrix}"],
    [r"2\mathbf{v}"],
    ["(x+1) + 2"],
    ["(x+1)2"],
    [r"0.\overline{2}"],
    ["2i", r"2\mathrm{i}"],
    ["x + 2", "x+2"],
    ["3 - 2"],
    [r"1 \pm 2", "1 ± 2"],
    [r"\log_2 10"],
    [r"x \le 2", r"x\leq2", "x ≤ 2", "x <= 2"],
    ["x > 2"],
    ["1:2"],
    ["|x-2|"],
    ["(1, 2)", r"\left( 1,2 \right)", r"(1.0, \frac{4}{2})"],
    ["(2, 1)", "(x, y) = (2, 1)"],
    ["(3, 2)"],
    ["[1, 2)", r"\left[1,2\right)"],
    ["(1,200)", "(1, 200)"],
    ["1200", "1,200"],
    [r"\{1, 2\}"],
    [r"(-\infty, 1) \cup (2, \infty)"],
    [r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix}1\\2.0\end{pmatrix}"],
]
# Among words, these can only be told from what surrounds them by a box or by dollar signs.
DELIMITED = [
    ["1, 2", "1,2"],
    ["x=1, y=2"],
    ["x=1; y=2"],
    ["x + y = 2"],
    [r"1 \text{ or } 2"],
    [r"2 \text{ or more}"],
    ["1, 200"],
    [r"\frac{1}{8}", r"1 \over 8", r"{1 \over 8}", r"\displaystyle{\frac{1}{8}}"],
    [r"\frac{1}{4} mgh"],
    [r"2\mathrm{x}^3"],
    [r"2\textbf{u}"],
    [r"2\text{ fifths}"],
    [r"2\text{ is not possible}"],
]


@pytest.mark.parametrize("forms", FORMS + DELIMITED, ids=lambda forms: forms[0])
def test_an_answer_is_the_same_however_it_is_written_and_wherever_it_stands(forms):
    places = ["@", "$@$", r"After 3 days: \boxed{@} in 9 ways", r"\fbox{$@$}", "9 - 8\n#### @", r"Of 9, it is \(@\)."]
    places += ["Of 9, it is $@$."] + ["Of 9, it is @.", "Of 9, **@** remain"] * (forms in FORMS)
    expected = last_number(rf"\boxed{{{forms[0]}}}")
    texts = [place.replace("@", form) for place in places for form in forms]
    assert expected is not None
    assert {text: answer for text in texts if (answer := last_number(text)) != expected} == {}


def test_different_answers_never_match():
    answers = {forms[0]: last_number(rf"\boxed{{{forms[0]}}}") for forms in FORMS + DELIMITED}
    assert [(a, b) for a, b in itertools.combinations(answers, 2) if answers[a] == answers[b]] == []


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{7{,}200}", 7200),
        (r"\boxed{36} eggs after 3 days", 36),
        (r"\boxed{36 eggs}", 36),
        (r"\boxed{\text{36 eggs}}", 36),
        (r"\boxed{0{,}125}", Fraction(1, 8)),
        (r"\boxed{1}, or rather \boxed{2}, of 3", 2),
        (r"\boxed{\boxed{5}}", 5),
        (r"$\boxed 5$ of 6", 5),
        (r"\boxed{5}. I put it in \boxed{} 2 times", 5),
        (r"\boxed{\text{(B)}}", "B"),
        (r"\boxed{\textbf{Evelyn}} of 3", "evelyn"),
        (r"It is 3, so \boxed{12", None),
        (r"\boxed{3}. No: \boxed{\frac{1}{4}", None),
        (r"It is 3, so \boxed", None),
        ("#### 1. Add them\nSo 42.", 42),
        ("#### 2 ways\n" r"\boxed{42}", 42),
        ("#### 18 eggs in 3 days", 18),
        ("She makes 9 x $2 = $18 a day.", 18),
        ("It was $5 and is $18.", 18),
        (r"So \[ \text{Total} = 9 \text{ eggs} \times 2 = 18 \text{ dollars} \] for $x_1$.", 18),
        ("The area is 18 cm^2.", 18),
        ("The area is 18 m^2.", 18),
        ("She can eat 48g.", 48),
        ("It's -5", -5),
        ("Sums:\n- 18 eggs (or 19)", 19),
        ('{"answer": 18}', 18),
        ("<a>18</a>", 18),
        ("答案是18个。", 18),
        ("So she has 16 - 3", "16-3"),
        (r"\boxed{3万}", "3万"),
        (r"\boxed{5\text{ millions}}", 5_000_000),
        (r"\boxed{5m}", "5m"),
        ("B", None),
        ("5!", "5!"),
        ("It is 5!", 5),
        ("It is 18 cm².", 18),
    ],
)
def test_the_answer_is_found_in_an_output(text, answer):
    assert last_number(text) == answer


def test_a_boxed_fraction_does_not_match_another_with_its_denominator(tmp_path):
    lines = [line(r"So \boxed{\frac{1}{4}}", r"\frac{3}{4}"), line(r"\boxed{7{,}200}", "#### 7200", id=1)]
    assert save(tmp_path / "wrong", lines[:1], {"m": target("Match")})["m"]["value"] == 0
    assert save(tmp_path / "right", lines[1:], {"m": target("Match")})["m"]["value"] == 1


def test_a_vote_counts_whole_answers():
    texts = [r"\boxed{\frac{1}{4}}", r"\boxed{\frac{3}{4}}", r"\boxed{0.75} of 4", r"\boxed{4"]
    rest = {"id": "0", "index": 0, "token_ids": [], "score": 0.0, "logprob": 0.0, "token_logprobs": []}
    outputs = [Output(text=text, finish_reason="eos", **rest) for text in texts]
    assert MajorityVote(extract=last_number).scores(outputs, None) == [0.25, 0.5, 0.5, 0]


@pytest.mark.parametrize("loop", ["{", "(", "$", r"\(", r"\boxed{", r"\frac{", "1+", "1 ", "9", r"\text{a}", "#### "])
def test_an_output_that_loops_is_read_quickly(loop):
    start = time.process_time()
    for text in (loop * 10_000, rf"\boxed{{1{loop * (900 // len(loop))}}}"):
        last_number(text)
    assert time.process_time() - start < 5


@given(
    st.lists(st.sampled_from([r"\boxed{", r"\frac", r"\text{", r"\sqrt", "#### ", "million", *"{}()$^/=,.-0 19xe²½\n"]))
)
def test_no_text_makes_the_extractor_raise(pieces):
    assert isinstance(last_number("".join(pieces)), Fraction | str | None)
