"""The normal form of a mathematical answer, in LaTeX or plain text: an exact rational, or else its tidied text.

Only notation is undone, and no algebra is tried. So `x+1` and `1+x` differ, and no expression becomes one of its parts.
"""

import unicodedata
from fractions import Fraction

import regex

Answer = Fraction | str

LONGEST = 1000  # characters; a model can loop on digits, and Python refuses to parse very long integers

DIGITS = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?:[\x20\xa0\u2009\u202f]\d{3})+)(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
FUNCTION = r"(?:sqrt|pi|(?:arc)?(?:sin|cos|tan)|cot|log|ln|exp)(?![A-Za-z])"
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SHORT_UNIT = (
    r"(?i:[ckm]m|[km]gs?|kms|ml|ft|in|oz|lbs?|hrs?|[ap]m|yds?|yrs?|min|sec|day|deg|gal|cal|[km]ph|mpg|[br]pm|kwh|p[ct]s"
    r"|[gm]bps|tb?sp|cup|sq|usd|th|(?<=1)st|(?<=2)nd|(?<=3)rd)(?![A-Za-z])"
)
# Letters that are variables: the usual runs, a few without a vowel, and a few that touch their coefficient.
_PRODUCTS = r"(?:abcd?|ijk|uvw|w?xyz|[b-df-hj-np-tv-xz]{3,4}|(?<=[\d}])[A-Za-z]{2,3})(?![A-Za-z])"
# Two letters are a product of variables too, unless they are a common word or a unit.
WORD = (
    rf"(?:(?<![A-Za-z\\])(?:{_SHORT_UNIT}|(?!{FUNCTION}|{_PRODUCTS})(?:[A-Za-z]{{3,}}"
    r"|(?i:a[nst]|b[ey]|[dgnst]o|[hmw]e|i[fst]|o[fnr]|u[ps])(?![A-Za-z])))|[^\P{L}A-Za-z\p{Greek}]+|\p{Greek}{3,})"
)
TEXT = r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf|tt)|mbox|operatorname|boldsymbol)\s*"

_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": "*", "·": "*", "⋅": "*", "÷": "/", "\u2044": "/", "\uff0c": ","}
    | {"π": r"\pi ", "√": r"\sqrt ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne "}
    | {"\u222a": r"\cup ", "≈": "=", "°": r"^\circ "}
)
_SIMPLE = r"(?:\d+|[A-Za-z]|\\pi|\\sqrt\{\d+\})"
# A lone letter that names no unit is a number, as i and e are, or a variable.
_UNIT_TEXT = r"\\(?:text(?:bf|rm)?|mathrm|mbox)\s*\{(?!\s*[abeiknp-ru-z]\s*\})[^{}\d\\]*(?:\^\{\d\})?\}"
_UNIT = rf"(?:{_UNIT_TEXT}|{WORD}|(?<=\s)[mgL]\b)(?:\^\{{-?\d\}})?"


def _rules(*rules: tuple[str, str]) -> list[tuple[regex.Pattern, str]]:
    return [(regex.compile(pattern), replacement) for pattern, replacement in rules]


_NOTATION = _rules(
    # TeX's separators of thousands, and its decimal comma.
    (r"(?<=\d)(?:\{,\}|,\\!|\\,)\s*(?=\d{3}(?!\d))(?<!\b0\{,\})", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    # Layout, and the signs of money, percentages and degrees.
    (r"\\\\", ";"),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle)(?![A-Za-z])|\\[!()\[\]]|\\?[%\p{Sc}]", ""),
    (r"\\(?:begin|end)\{(?:align|equation|gather)[a-z]*\*?\}|&(?=\s*=)", ""),
    (r"\\[,;:\s]|\\q?quad|~", " "),
    (rf"\^\s*(?:\\circ|\{{\s*\\circ\s*\}})(?:\s*[CF]\b)?|\\degree|{TEXT}\{{\s*\}}", ""),
    # One spelling for each operation.
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"^([^{}]+)\\over(?![A-Za-z])([^{}]+)$|\{([^{}]+)\\over(?![A-Za-z])([^{}]+)\}", r"{\\frac{\1\3}{\2\4}}"),
    (r"\{bmatrix\}", "{pmatrix}"),
    (r"\\varnothing", r"\\emptyset"),
    (r"(?<=^|[,(]\s*)\+\s*(?=\\infty)", ""),
    (rf"(?<=\d)\^\{{?(?:{TEXT})?\{{(?:st|nd|rd|th)\}}\}}?$", ""),
    (r"\\(?:times|cdot)(?![A-Za-z])", "*"),
    (r"\\(le|ge|ne)q(?:slant)?(?![A-Za-z])", r"\\\1"),
    (r"\\div(?![A-Za-z])", "/"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"\\approx|(?<=^\s*[A-Za-z]\s*)\\in\b", "="),
    (r"(?<=[\w)]) ?\*\* ?(?=[\w(-])", "^"),
    (rf"(?<![A-Za-z\\])({FUNCTION})", r"\\\1"),
    # Braces around every argument.
    (r"(\^|_|\\sqrt)\s*(?:\(([^()]*)\)|(-?\d+(?:\.\d+)?|\\[A-Za-z]++(?!\{)|[A-Za-z]))", r"\1{\2\3}"),
    (r"\\frac\s*(\\[A-Za-z]+|\w)", r"\\frac{\1}"),
    (r"(?<=\\frac\s*\{(?:[^{}]|\{[^{}]*\})*\})\s*(\\[A-Za-z]+|\w)", r"{\1}"),
)
_UNITS = regex.compile(rf"(?<=[\d}})]|\\pi)\s*{_UNIT}(?:[\s/*.]*+(?:(?>{_UNIT})|(?<=/)[a-z](?:\^\{{\d\}})?))*+$")
_NO_UNIT = regex.compile(
    r"(?i)\b(?:or|not|and up|[ap]\.?m|factorial|dozen|hundred|halves|thirds|quarters)\b"
    r"|\b(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand|million)ths\b|^\W*(?:squared|cubed|[万萬亿億])"
)
_SCALE = regex.compile(rf"(?<=[\d}}])\s*(?:{TEXT}\{{\s*)?({'|'.join(SCALES)})s?\b.*")
_STYLED = regex.compile(TEXT + r"(?<group>\{((?:[^{}]++|(?&group))*+)\})")
_NAME = regex.compile(r"(?:[A-Za-z]+|\\[A-Za-z]+(?:\{?[A-Z]+\}?)?)(?:_\{[^{}]*\})?(?:\([^()]*\))?|\([a-z,]+\)")
# Of a tuple, an interval, a set or a matrix.
_MEMBER = regex.compile(r"(?<=^|[,;&(\[]|\\\{|matrix\})(?!\\begin)[^,;&()\[\]]+?(?=$|[,;&)\]]|\\\}|\\end)")
_RATIONAL = regex.compile(
    rf"""(?x)(?<sign>[-+]?)(?:
        (?<whole>\d+)?\\frac\{{(?<above>-?{DIGITS})\}}\{{(?<below>-?{DIGITS})\}}
      | (?:(?<whole>\d+)\x20)?(?<above>{DIGITS})/(?<below>-?{DIGITS})
      | (?<above>{DIGITS})[eE](?<power>[-+]?\d{{1,3}})
      | (?:(?<above>{DIGITS})\*)?(?<base>\d+)\^\{{(?<power>-?\d{{1,3}})\}}
      | (?<above>{DIGITS})
    )"""
)


def normal_form(text: str) -> Answer | None:
    """Without spacing, styles, units and a leading `x =`. None if nothing is left, or if the text is too long."""
    if len(text) > LONGEST:
        return None
    text = regex.sub(r"[⁰¹²³⁴-⁹⁻]+", lambda found: f"^{{{unicodedata.normalize('NFKC', found[0])}}}", text)
    text = regex.sub(r"[¼-¾⅐-⅞]", lambda found: f" {unicodedata.normalize('NFKC', found[0])}", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, replacement in _NOTATION:
        text = pattern.sub(replacement, text)
    text = _result(text.strip().rstrip(". "))
    if (styled := _STYLED.fullmatch(text)) and regex.search(r"\d", text):
        text = styled[2].strip()
    if (scale := _SCALE.search(text)) and (size := _rational(_compact(text[: scale.start()]))) is not None:
        return size * SCALES[scale[1]]
    if (units := _UNITS.search(text)) and _is_unit(units[0], text[: units.start()]):
        text = text[: units.start()]
    return _value(_compact(text))


def _result(text: str) -> str:
    """The right side of `x = 5` or `3 + 4 = 7`. An equation such as `x + y = 5`, or a list of them, stays whole."""
    *sides, result = text.split("=")
    between = (regex.search(r",(?!\d{3})|;\s*\S|\b(?:or|and)\b", side) for side in sides[1:])
    if not sides or any(between) or regex.search(r"[<>]|\\[lg]e\b|!$", sides[0]):
        return text
    has_variables = regex.search(r"[A-Za-z]", regex.sub(rf"{TEXT}\{{[^{{}}]*\}}|\\[A-Za-z]+|{WORD}", "", sides[0]))
    return result.strip() if len(sides) > 1 or not has_variables or _NAME.fullmatch(_compact(sides[0])) else text


def _is_unit(units: str, rest: str) -> bool:
    return bool(regex.search(r"\d|\\pi", rest)) and not _NO_UNIT.search(_STYLED.sub(r" \2", units))


def _compact(text: str) -> str:
    """Only the spaces that keep two numbers apart remain. Words lose their case, and variables keep it."""
    while _STYLED.search(text):
        text = _STYLED.sub(r" \2 ", text)
    text = regex.sub(r"(?<![\\\p{L}])\p{L}{2,}", lambda word: word[0].casefold(), text)
    return regex.sub(r"(?<!\d,?) | (?!\d)|(?<=,) (?!\d{3})", "", " ".join(text.split()))


def _value(text: str) -> Answer | None:
    if enclosed := regex.fullmatch(r"\(([^(),]*)\)|\[([^\[\],]*)\]|\{((?:[^{},]|\{[^{}]*\})*)\}", text):
        text = enclosed[enclosed.lastindex]
    if (number := _rational(text)) is not None:
        return number
    return _MEMBER.sub(_member, text.replace(", ", ",")) or None


def _member(found: regex.Match) -> str:
    if (number := _rational(found[0])) is not None:
        return str(number)
    text = regex.sub(rf"^(-?)({_SIMPLE}++)/({_SIMPLE})$", r"\1\\frac{\2}{\3}", found[0])
    return regex.sub(rf"^\\frac\{{-(?={_SIMPLE}++\}})", r"-\\frac{", text)


def _rational(text: str) -> Fraction | None:
    if not (found := _RATIONAL.fullmatch(text)):
        return None
    above, below = (Fraction(regex.sub("[, ]", "", found[part] or "1")) for part in ("above", "below"))
    base, power = found["base"] or "10", int(found["power"] or 0)
    if not below or not int(base) or len(base) * abs(power) > LONGEST:
        return None
    size = int(found["whole"] or 0) + above / below * Fraction(base) ** power
    return -size if found["sign"] == "-" else size
