"""Overlap with references, by the field's own libraries, which are imported when a config names them."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from typing import Any

from decodelab.engine.base import checks
from decodelab.experiments.config.errors import needs_extra
from decodelab.experiments.metrics import words
from decodelab.experiments.metrics.metric import Item, Metric, Ratio

_TOKENIZERS = {"zh": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}  # sacrebleu's own choice for each language
_LANGUAGES = {"zh": "Chinese", "ja": "Japanese", "ko": "Korean", "unspaced": "a script without spaces, such as Thai"}


class _Sacre(Metric):
    """Uses the two methods through which sacrebleu's own bootstrap reaches a metric's statistics."""

    needs_references = True

    def __init__(self, scorer: Any, arguments: Mapping[str, Any]) -> None:
        for name, value in arguments.items():  # sacrebleu checks none of these
            if name in ("lowercase", "effective_order", "whitespace", "eps_smoothing"):
                checks.boolean(name, value)
            elif name.endswith("_order"):
                checks.integer(name, value, 0 if name == "word_order" else 1)
        self._scorer = scorer(**arguments)
        self._reference_counts: set[int] = set()

    def statistics(self, item: Item) -> Sequence[float]:
        self._reference_counts.add(len(item.references))
        return self._scorer._extract_corpus_statistics([item.text], [[one] for one in item.references])[0]

    def value(self, totals: Sequence[float], prompts: int) -> float:
        return self._scorer._compute_score_from_stats(list(totals)).score  # a copy: add-k smoothing writes to it

    def signature(self) -> str:
        self._scorer.num_refs = min(self._reference_counts) if len(self._reference_counts) == 1 else -1  # -1 is "var"
        return str(self._scorer.get_signature())


class Bleu(_Sacre):
    """Corpus BLEU (Papineni et al. 2002). The arguments are those of `sacrebleu.BLEU`.

    Without `tokenize`, the tokenizer is sacrebleu's for `trg_lang` or for the references' language. Outputs have no say
    in it, so all runs on one corpus get the same.
    """

    definition = 2

    def __init__(self, tokenize: str | None = None, trg_lang: str | None = None, **arguments: Any) -> None:
        from sacrebleu.metrics import BLEU

        if not isinstance(trg_lang, str | None):
            raise TypeError(f"trg_lang must be a language's code, such as zh, not {trg_lang!r}")
        checks.known("smooth_method", [arguments.get("smooth_method", "exp")], BLEU.SMOOTH_DEFAULTS)
        self._arguments = arguments
        self._chosen = tokenize or _TOKENIZERS.get((trg_lang or "").lower().replace("_", "-").partition("-")[0])
        self._use(self._chosen or BLEU.TOKENIZER_DEFAULT)

    def prepare(self, references: Iterable[str]) -> None:
        if self._chosen or not (found := sorted(words.languages(references))):
            return
        if len(found) > 1 or found[0] not in _TOKENIZERS:
            raise ValueError(
                f"BLEU has no standard tokenizer for references in {' and '.join(_LANGUAGES[one] for one in found)}; "
                "set KEY.tokenize=char, or flores200, which sacrebleu downloads"
            )
        self._use(_TOKENIZERS[found[0]])

    def _use(self, tokenize: str) -> None:
        from sacrebleu.metrics import BLEU

        checks.known("tokenize", [tokenize], BLEU.TOKENIZERS)
        try:
            super().__init__(BLEU, {**self._arguments, "tokenize": tokenize})
        except RuntimeError as error:
            if not tokenize.endswith("-mecab"):
                raise
            language = tokenize.removesuffix("-mecab")
            raise ValueError(
                f"BLEU for {_LANGUAGES[language]} needs MeCab: run pip install 'sacrebleu[{language}]', "
                "or set KEY.tokenize=char, whose scores are not comparable with MeCab's"
            ) from error


class ChrF(_Sacre):
    """Corpus chrF (Popović 2015). The arguments are those of `sacrebleu.CHRF`."""

    def __init__(self, **arguments: Any) -> None:
        from sacrebleu.metrics import CHRF

        super().__init__(CHRF, arguments)


class Rouge(Metric):
    """The mean F-measure against each prompt's best reference (Lin 2004), over the words of any script."""

    needs_references = True
    definition = 2

    def __init__(self, variant: str = "rougeL", stem: bool = True) -> None:
        from rouge_score import rouge_scorer

        checks.known("variant", [variant], ["rouge1", "rouge2", "rouge3", "rouge4", "rougeL", "rougeLsum"])
        self._variant, self._stem = variant, checks.boolean("stem", stem)
        self._scorer = rouge_scorer.RougeScorer([variant], tokenizer=words.Stemmed(stem))

    def statistics(self, item: Item) -> float | None:
        if not any(map(words.words, item.references)):
            return None
        text, *references = item.text, *item.references
        if self._variant == "rougeLsum":  # rouge-score takes each line for a sentence
            text, *references = ("\n".join(words.sentences(one)) for one in (text, *references))
        return 100 * self._scorer.score_multi(references, text)[self._variant].fmeasure

    def signature(self) -> str:
        stem, split = "yes" if self._stem else "no", "|split:punkt-untrained" if self._variant == "rougeLsum" else ""
        return f"{self._variant}|stem:{stem}|tok:unicode{split}|rouge-score:{metadata.version('rouge-score')}"


class Wer(Ratio):
    """The corpus's word error rate: jiwer's edits over the words of each prompt's closest reference. Lower is better.

    With `normalize`, case and punctuation do not count, and a script without spaces has a word for each character.
    """

    needs_references = True
    unit = "%"
    meaning = "word error rate; lower is better"

    def __init__(self, normalize: bool = True) -> None:
        try:
            import jiwer
        except ImportError as error:
            raise ValueError(needs_extra("Wer", "wer")) from error
        self._align, self._normalize = jiwer.process_words, checks.boolean("normalize", normalize)

    def statistics(self, item: Item) -> Sequence[float] | None:
        found = []
        for reference in filter(None, map(self._words, item.references)):
            edits = self._align(" ".join(reference), " ".join(self._words(item.text)))
            found.append((edits.substitutions + edits.deletions + edits.insertions, len(reference)))
        return min(found, key=lambda one: one[0] / one[1], default=None)

    def signature(self) -> str:
        return f"wer|norm:{'unicode' if self._normalize else 'none'}|jiwer:{metadata.version('jiwer')}"

    def _words(self, text: str) -> list[str]:
        """An apostrophe does not part a word."""
        return words.words(text.replace("'", "").replace("\u2019", "")) if self._normalize else text.split()
