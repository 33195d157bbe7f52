"""An extractor turns an output or a reference into its answer, or None."""

import re
import unicodedata

import regex

from decodelab.experiments.metrics.latex import DIGITS, FUNCTION, LONGEST, SCALES, TEXT, WORD, Answer, normal_form

_BOX = regex.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])\s*+(?!\{\s*\})")  # an empty one quotes the instruction
_MARK = regex.compile(r"#### +(?!\**\d+[.):] +[\p{L}*])(.+)")  # `#### 1. Add them` is a heading
_VALUE = regex.compile(r"(?<!_\{?\d*)\d|[π∞⁰¹²³⁴-⁹¼-¾⅐-⅞]|\\(?:pi|infty|[dt]?frac|sqrt)(?![A-Za-z])")


def _nested(opening: str, content: str, closing: str) -> str:
    """To a fixed depth, so that a text that loops on opening brackets takes linear time."""
    group = "(?!)"
    for _ in range(5):
        group = rf"{opening}(?:{group}|{content})*+{closing}"
    return group


_BRACES = _nested(r"\{", r"[^{}]", r"(?:\}|\Z)")
_BRACKETS = _nested(r"(?:[(\[]|\\?\{)", r"""(?:(?&tex)|(?!(?&word)|\\\})[^()\[\]{}\n"'=])""", r"(?:[)\]]|\\?\})")
_GRAMMAR = rf"""(?x)(?(DEFINE)
    (?<word> {WORD} )
    (?<braces> {_BRACES} )
    (?<tex> \\[A-Za-z]++ (?:\[\d+\])? (?&braces)*+ | \\[,;:!%$\x20] )
    (?<formula> (?: {TEXT} (?&braces) | \\(?:begin|end) (?&braces) | \\[A-Za-z]++ | \\. | (?!(?&word)) [^$\n] )++ )
    (?<gap>  # a space that does not end a product, as in 2 \pi r
        (?<= \\[A-Za-z]+(?:_\S{{1,5}})? | frac\x20\w | \\[,;:!] ) \x20
      | \x20 (?= \\[A-Za-z] | [√π¼-¾⅐-⅞] | {FUNCTION} )
      | (?<=\d) \x20 (?= [xyz](?!\w|\x20?[\d$(]) )
    )
    (?<number>  # or what joins its digits, as in 1:2, 7{{,}}200 and 0.\overline 3
        \d+\x20\d+/\d+ | \p{{Sc}}?{DIGITS} (?:\x20(?:{"|".join(SCALES)})\b)?
      | (?<=\d) (?: (?:[,:]|\{{,\}})(?=\d|\\!) | \.(?=\\o) )
    )
    (?<factor>
        \\begin\{{ (?s:.){{1,{LONGEST}}}? \\end(?&braces) | (?&tex) | [\^_](?&braces) | {_BRACKETS} | \|[^|\s]++\|
      | (?&number) | {FUNCTION} | [√∞%⁰¹²³⁴-⁹⁻¼-¾⅐-⅞] | °[CF]? | (?!(?&word)) [A-Za-z\p{{Greek}}]{{1,4}}
    )
    (?<term> (?:(?<![\w)])[-\u2212\u2013±])? (?!\x20|%) (?:(?&gap)|(?&factor))++ )
    (?<operator>
        \*\*(?=\d) | (?<=\x20)\*\*(?=\x20) | [<>]= | [+*/^_<>±≤≥≠·÷\u00d7\u222a] | x(?=\x20)
      | (?<!\p{{L}}\x20(?=.\d)) [-\u2212\u2013]  # in "a -5 loss" it is a sign
    )
    (?<expression> (?&term) (?: \x20?(?&operator)\x20? [-\u2212]?(?&term) )*+ )
)"""
# A text, from left to right: formulas between their delimiters, what is no mathematics, and bare expressions.
_PIECE = regex.compile(
    rf"""{_GRAMMAR}
      \\\( (?<delimited>(?s:.){{1,{LONGEST}}}?) \\\) | \\\[ (?<delimited>(?s:.){{1,{LONGEST}}}?) \\\]
    | \$\$ (?<delimited>[^$]++) \$\$ | \$ (?<delimited>(?&formula)) \$(?!\d)
    | (?: (?&word) | (?<=[\d$)]\x20)m(?=[\^²³]) ) (?:\^\{{?\d\}}?|[⁰¹²³⁴-⁹])? | </?\w+> | (?<=\p{{L}})['\u2019]\p{{L}}+
    | (?<bare>(?&expression))
    """
)
_ONLY_MATHEMATICS = regex.compile(
    rf"{_GRAMMAR} (?=.*\\[A-Za-z]) (?&formula) | (?&expression) (?: \x20?[,;=]\x20? (?&expression) )*+ [.!]?"
)
_PLAIN_NUMBER = regex.compile(rf"(?:(?<![\w)])[-\u2212][$€£]?)?{DIGITS}(?:/[1-9]\d*)?")


def last_number(text: str) -> Answer | None:
    """What is in the last `\\boxed{}`, else what follows GSM8K's mark `#### `, else the last number of all.

    A number that is part of an expression stands for all of it. 2,125 and $2125.00 and \\frac{4250}{2} are equal.
    """
    if boxes := list(_BOX.finditer(text)):
        return _boxed(text[boxes[-1].end() :])
    for line in _MARK.findall(text):
        first = _PIECE.match(line.lstrip("*"))
        if _is_mathematics(line):
            return normal_form(line)
        if first and _has_value(first):
            return _answer(first)
    if _is_mathematics(text):
        return normal_form(text)
    pieces = list(filter(_has_value, _PIECE.finditer(text)))
    return _answer(pieces[-1]) if pieces else None


def final_part(text: str) -> tuple[str, bool]:
    """The line after GSM8K's mark, unless the text has a box; else all of it. And whether that is only mathematics."""
    part = text if _BOX.search(text) else next(iter(_MARK.findall(text)), text)
    return part, "$" not in part and _is_mathematics(part)


def _boxed(rest: str) -> Answer | None:
    """`rest` follows the command. A box that was cut off gives no answer, whatever came before it."""
    if not rest.startswith("{"):
        first = _PIECE.match(rest)
        return _answer(first) if first and _has_value(first) else None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return normal_form(rest[1 : brace.start()])
    return None


def _is_mathematics(text: str) -> bool:
    """As a reference often is. A lone letter is not: among words, an output's letter could not be found."""
    text = text.strip()
    has_more_than_letters = regex.search(r"[\d²³π∞\\+^/]|\b\w ?- ?\w\b", text)
    return len(text) <= LONGEST and bool(has_more_than_letters and _ONLY_MATHEMATICS.fullmatch(text))


def _has_value(piece: regex.Match) -> bool:
    return bool(_VALUE.search(piece["delimited"] or piece["bare"] or ""))


def _answer(piece: regex.Match) -> Answer | None:
    """Among words, 48g is a weight and no product."""
    return normal_form(piece["delimited"] or regex.sub(r"(?<=^[\d.,]+)[gmL]$", "", piece["bare"]))


def normalised(text: str) -> str | None:
    """The whole text without case, punctuation and extra spaces, and without articles unless it is only one.
    A number keeps its sign, point and slash.
    """
    kept = {at for number in _PLAIN_NUMBER.finditer(text) for at in range(*number.span()) if text[at] != ","}
    letters = (c for at, c in enumerate(text) if at in kept or not unicodedata.category(c).startswith("P"))
    words = "".join(letters).casefold().split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words) or None


def pattern(text: str, regex: str) -> str | None:
    """The last match of `regex`: its first group, if it has one."""
    matches = list(re.finditer(regex, text))
    return matches[-1][min(1, matches[-1].re.groups)] if matches else None
