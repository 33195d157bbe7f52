"""Scoring one run, a batch of lines at a time."""

import hashlib
import itertools
import json
import math
import os
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import decodelab
from decodelab.experiments.config.errors import UsageError
from decodelab.experiments.metrics import Item, Metric, Seconds
from decodelab.experiments.runs.folder import PROMPT_SCORES, SCORES, replace_file
from decodelab.experiments.runs.formats import OutputLine, RunMetrics, ScoreEntry, finite_or_none
from decodelab.experiments.scoring import bootstrap
from decodelab.experiments.scoring.bootstrap import Estimate
from decodelab.experiments.scoring.metric_config import build_metric, keyed
from decodelab.experiments.scoring.scores import FORMAT_VERSION, Score

_BATCH = 256  # prompts


class Scorer:
    """The metrics of a config's `metrics` section, in which null turns one off. It scores one run."""

    def __init__(self, section: object) -> None:
        if not isinstance(section, Mapping):
            raise TypeError(f"metrics is a group of keys, as in metrics=translation, not {section!r}")
        self._section = {name: spec for name, spec in section.items() if spec is not None}
        self._tallies = [_Tally(name, build_metric(name, spec)) for name, spec in self._section.items()]

    @property
    def timed(self) -> bool:
        return any(isinstance(tally.metric, Seconds) for tally in self._tallies)

    def check(self, references: Sequence[Sequence[str]]) -> None:
        """Refuses, before any work, a run with these references for each prompt that could not be scored."""
        names = [tally.name for tally in self._tallies if tally.metric.needs_references]
        if names and not any(references):
            raise ValueError(f"there are no references for {', '.join(names)}; name them with data.references")
        self._prepare(lambda: references)

    def save(
        self, folder: Path, run: RunMetrics, lines: Iterable[OutputLine], source: Path | None = None
    ) -> dict[str, ScoreEntry]:
        """Writes the scores into `folder`, and returns them without their replicates. `run` is the run's
        metrics.json, and `source` its folder, if that is another.
        """
        failed: list[bool] = []
        data = hashlib.sha256()  # two runs can be paired if this is equal

        def scored() -> Iterator[str]:
            items = self._items(lines, run, folder)
            size = _BATCH if any(tally.batched for tally in self._tallies) else 1
            while batch := list(itertools.islice(items, size)):
                own = {tally.name: tally.add(batch) for tally in self._tallies}
                for place, item in enumerate(batch):
                    failed.append(not item.outputs)
                    data.update(json.dumps([item.prompt, item.references]).encode())
                    yield json.dumps({"id": item.id, **{name: scores[place] for name, scores in own.items()}}) + "\n"

        replace_file(folder / PROMPT_SCORES, scored())
        scores = {tally.name: tally.score(replicates) for tally, replicates in self._resample(len(failed)).items()}
        config = {**run["config"], "metrics": self._section}
        write(folder, {**run, "config": config}, scores, data.hexdigest(), len(failed), sum(failed), source)
        return {name: score.entry() for name, score in scores.items()}

    def _items(self, lines: Iterable[OutputLine], run: RunMetrics, folder: Path) -> Iterator[Item]:
        """The lines, once the metrics have seen all references. They wait on disk, as a run may not fit in memory."""
        with tempfile.TemporaryFile(dir=folder) as file:
            count = 0
            for line in lines:
                pickle.dump({**line, "trace": None}, file)  # no metric reads a trace, which is large
                count += 1

            def again() -> Iterator[OutputLine]:
                file.seek(0)
                yield from (pickle.load(file) for _ in range(count))

            self._prepare(lambda: (line["references"] for line in again()))
            for line in again():
                yield Item(
                    id=line["id"],
                    prompt=line["prompt"],
                    outputs=line["outputs"],
                    references=line["references"],
                    record=line["record"],
                    stats=line["stats"] or {},
                    run=run,
                )

    def _prepare(self, references: Callable[[], Iterable[Sequence[str]]]) -> None:
        for tally in self._tallies:
            try:
                tally.metric.prepare(text for texts in references() for text in texts)
            except ValueError as error:
                raise UsageError(f"metrics.{tally.name}: {keyed(error, tally.name)}") from error

    def _resample(self, prompts: int) -> dict["_Tally", list[float]]:
        replicates: dict[_Tally, list[float]] = {tally: [] for tally in self._tallies}
        varying = [tally for tally in self._tallies if tally.has_interval]
        for draws in bootstrap.resamples(prompts) if varying else ():
            for tally in varying:
                replicates[tally] += tally.values(draws)
        return replicates


def write(
    folder: Path,
    run: RunMetrics,
    scores: Mapping[str, Score],
    data: str,
    prompts: int,
    failed: int = 0,
    source: Path | None = None,
) -> None:
    """The file that `ScoredRun` reads, whose fields these are."""
    saved = {
        "format_version": FORMAT_VERSION,
        "run": os.path.relpath((source or folder).resolve(), folder.resolve()),
        **{key: run.get(key) for key in ("config", "fingerprint", "versions", "commit", "hardware")},
        "scored_by": decodelab.__version__,
        "data": data,
        "prompts": prompts,
        "failed": failed,
        "scores": {name: vars(score) for name, score in scores.items()},
    }
    replace_file(folder / SCORES, [json.dumps(saved), "\n"])


class _Tally:
    """One metric's statistics, packed as machine numbers."""

    def __init__(self, name: str, metric: Metric) -> None:
        self.name, self.metric = name, metric
        self.batched = type(metric).batch is not Metric.batch
        self._seen = 0
        self._positions, self._numbers = array("q"), array("d")

    @property
    def has_interval(self) -> bool:
        return len(self._positions) >= bootstrap.FEWEST_PROMPTS and not isinstance(self.metric, Seconds)

    def add(self, items: Sequence[Item]) -> list[float | None]:
        """Returns each prompt's own score."""
        needs_references = self.metric.needs_references
        asked = {place: one for place, one in enumerate(items) if (one.references if needs_references else one.outputs)}
        scores: list[float | None] = [None] * len(items)
        for (place, item), given in zip(asked.items(), self._statistics(list(asked.values())), strict=True):
            if given is not None:
                with self._blamed(f"on prompt {item.id}"):
                    scores[place] = self._note(self._seen + place, _numbers(given))
        self._seen += len(items)
        return scores

    def _statistics(self, items: Sequence[Item]) -> list[Any]:
        """A metric that takes one item at a time is asked so, and its exception then names the prompt."""
        found: list[Any] = []
        for some in [items] if items and self.batched else ([item] for item in items):
            which = f"prompt {some[0].id}" if len(some) == 1 else f"prompts {some[0].id} to {some[-1].id}"
            with self._blamed(f"on {which}"):
                if len(given := list(self.metric.batch(some))) != len(some):
                    raise ValueError(f"batch gave {len(given)} results for {len(some)} items")
            found += given
        return found

    def _note(self, position: int, numbers: list[float]) -> float | None:
        if len(numbers) * len(self._positions) != len(self._numbers):
            raise ValueError(f"it gave {len(numbers)} numbers, and another count for the prompts before")
        self._positions.append(position)
        self._numbers.extend(numbers)
        return finite_or_none(self._value(numbers, 1))

    def values(self, draws: np.ndarray) -> list[float]:
        """The score of each resample in `draws` [resamples, prompts]."""
        if len(self._positions) < self._seen:
            draws = draws[:, np.frombuffer(self._positions, np.int64)]
        totals = draws @ np.frombuffer(self._numbers).reshape(len(self._positions), -1)
        with self._blamed("on the totals"):
            return [self._value(row, int(n)) for row, n in zip(totals.tolist(), draws.sum(1), strict=True)]

    def score(self, replicates: Sequence[float]) -> Score:
        value = self.values(np.ones((1, self._seen)))[0] if self._positions else math.nan
        low, high = Estimate(value, np.array(replicates)).interval
        return Score(
            value=finite_or_none(value),
            low=finite_or_none(low),
            high=finite_or_none(high),
            prompts=len(self._positions),
            signature=self.metric.signature() if self._positions else None,
            kind=self.metric.kind,
            unit=self.metric.unit,
            meaning=self.metric.meaning,
            definition=self.metric.definition,
            replicates=[finite_or_none(replicate) for replicate in replicates],
        )

    def _value(self, totals: Sequence[float], prompts: int) -> float:
        try:
            return float(self.metric.value(totals, prompts)) if prompts else math.nan
        except ZeroDivisionError:  # a ratio that these prompts do not define
            return math.nan

    @contextmanager
    def _blamed(self, where: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UsageError(
                f"metrics.{self.name} failed {where}: {error!r}. The outputs are saved, and need no decoding again"
            ) from error


def _numbers(given: Any) -> list[float]:
    several = given if isinstance(given, tuple) or np.ndim(given) else [given]
    if isinstance(given, str) or not all(map(math.isfinite, several)):
        raise ValueError(f"it must give finite numbers, or None to leave the prompt out, not {given!r}")
    return [float(number) for number in several]
