"""Words and sentences in any script. Where a script has no spaces, each character with its marks counts as a word."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import regex

_KANA = r"\p{Hiragana}\p{Katakana}\u30fc"
# Line_Break=SA is Thai, Lao, Khmer, Myanmar and their relatives.
_OTHER_UNSPACED = r"\p{Line_Break=SA}\p{Tibetan}\p{Yi}\p{Javanese}\p{Balinese}"
_UNSPACED = rf"[\p{{Han}}{_KANA}{_OTHER_UNSPACED}]"
_CHARACTER = regex.compile(rf"{_UNSPACED}\p{{M}}*")
_WORD = r"[\p{L}\p{Nd}\u3007][\p{L}\p{Nd}\p{M}\u200c\u200d]*"
_SCRIPTS = {"zh": r"\p{Han}", "ja": f"[{_KANA}]", "ko": r"\p{Hangul}", "unspaced": f"[{_OTHER_UNSPACED}]"}
_NOTABLE = 0.05  # of a corpus's texts; fewer are quotations

_SENTENCE_END = regex.compile(r"\n|(?<=[^\P{Sentence_Terminal}.!?])")  # the ASCII ones are left to Punkt
_ABBREVIATIONS = (
    "mr mrs ms dr prof st jr sr gen gov sen rep rev lt col sgt capt inc corp co ltd vs e.g i.e a.m p.m u.s u.k u.n d.c "
    "jan feb aug sep sept oct nov dec mt ft ave"
)


def spaced(text: str) -> str:
    """With spaces around the characters of the scripts that have none. Any other text stays as it is."""
    return _CHARACTER.sub(r" \g<0> ", text)


def words(text: str, punctuation: bool = False) -> list[str]:
    """Runs of letters, digits and their marks, in one case and one Unicode form. On request, each other sign too."""
    found = regex.findall(rf"{_WORD}|\S" if punctuation else _WORD, spaced(unicodedata.normalize("NFC", text)))
    return [unicodedata.normalize("NFKC", word).casefold() for word in found]


class Stemmed:
    """A tokenizer for rouge-score. English words get its Porter stems, so plain English has exactly its tokens."""

    def __init__(self, stem: bool = True, punctuation: bool = False) -> None:
        from rouge_score import tokenizers

        self._english, self._punctuation = tokenizers.DefaultTokenizer(stem), punctuation

    def tokenize(self, text: str) -> list[str]:
        return [
            self._english.tokenize(word)[0] if word.isascii() and word.isalnum() else word
            for word in words(text, self._punctuation)
        ]


def sentences(text: str) -> list[str]:
    return [sentence for part in _SENTENCE_END.split(text) for sentence in _punkt().tokenize(part)]


@functools.cache
def _punkt() -> Any:
    """NLTK's splitter (Kiss and Strunk 2006). Its trained English model is a download, so a list stands in for it."""
    from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

    parameters = PunktParameters()
    parameters.abbrev_types = set(_ABBREVIATIONS.split())
    return PunktSentenceTokenizer(parameters)


def languages(texts: Iterable[str]) -> set[str]:
    """Those of a corpus that spaces do not split into words: `zh`, `ja`, `ko`, and `unspaced` for any other."""
    counts = Counter(map(_language, texts))
    if counts["ja"] > 2 * counts["zh"]:  # a short Japanese text may have no kana
        counts["ja"] += counts.pop("zh", 0)
    return {name for name, count in counts.items() if name and count > _NOTABLE * counts.total()}


def _language(text: str) -> str | None:
    counts = Counter({name: len(regex.findall(script, text)) for name, script in _SCRIPTS.items()})
    other_words = regex.findall(r"\p{L}[\p{L}\p{M}]*", regex.sub("|".join(_SCRIPTS.values()), " ", text))
    if counts.total() < max(len(other_words), 1):
        return None
    if counts["ja"] > counts["zh"] / 8:  # Japanese may be mostly kanji, while Chinese only borrows a kana or two
        counts["ja"] += counts.pop("zh")
    return counts.most_common(1)[0][0]
