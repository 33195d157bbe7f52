"""A run's progress while it decodes. Long outputs all end late, so it goes by tokens and not only by prompts."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Self

from tqdm import tqdm

from decodelab import Engine, Stats

Report = Callable[[Mapping[str, float]], None]

_EVERY = 1.0  # seconds


class Live:
    """A bar in the terminal, and rows for `report`. A token is one row of one step."""

    def __init__(
        self, engine: Engine, total: int, left: int, most: int | None, report: Report | None, hidden: bool = False
    ) -> None:
        """Of `total` prompts so many are `left`, and each takes at `most` so many tokens, if that is known."""
        self._engine, self._left, self._most, self._report = engine, left, most, report
        layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} prompts [{elapsed}{postfix}]"
        self._bar = tqdm(total=total, initial=total - left, desc="decoding", bar_format=layout, disable=hidden)
        self._before, self._finished, self._earlier_tokens = total - left, 0, 0
        self._counted: Stats = engine.stats  # of the latest call whose tokens are among the earlier ones
        self._start, self._lock, self._over = time.perf_counter(), threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        self._show()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()
        self._show()
        self._bar.close()

    def finish_prompt(self, count: int = 1) -> None:
        self._finished += count
        self._bar.update(count)

    def finish_call(self) -> None:
        with self._lock:
            self._earlier_tokens, self._counted = self._tokens(), self._engine.stats

    def _tokens(self) -> int:
        stats = self._engine.stats
        return self._earlier_tokens + (0 if stats is self._counted else stats.rows)

    def _tick(self) -> None:
        while not self._over.wait(_EVERY):
            self._show()

    def _show(self) -> None:
        with self._lock:
            tokens, seconds = self._tokens(), time.perf_counter() - self._start
        row = {"prompts": self._before + self._finished, "tokens": tokens, "seconds": seconds}
        if tokens:
            row["tokens_per_second"] = rate = tokens / seconds
            text = f"{rate:,.0f} tokens/s"
            if (to_come := tokens_left(tokens, self._finished, self._left, self._most)) is not None:
                row["seconds_left"] = to_come / rate
                text += f", {tqdm.format_interval(to_come / rate)} left"
            self._bar.set_postfix_str(text)
        if self._report:
            self._report(row)


def tokens_left(tokens: int, finished: int, prompts: int, most: int | None) -> float | None:
    """The lower of what the limits allow, and what the prompts so far suggest."""
    guesses = [tokens / finished * (prompts - finished)] if finished else []
    guesses += [] if most is None else [max(0, most * prompts - tokens)]
    return min(guesses, default=None)
