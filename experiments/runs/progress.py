"""What a run's decoding has cost, added up over its calls, attempts and shards."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from decodelab import Stats
from decodelab.experiments.runs.formats import RunMetrics

_SIZES = ("cache_tokens", "peak_cache_tokens", "graphs")  # the engine's other statistics are counts


@dataclass(frozen=True)
class Progress:
    seconds: float = 0.0
    engine: dict[str, int] = field(default_factory=dict)
    shared_cache: bool = False
    """Whether the prefix cache may have held another job's prompts, which makes `seconds` too low to compare."""
    slow_paths: list[str] = field(default_factory=list)
    user_seconds: float = 0.0

    @classmethod
    def of_call(cls, seconds: float, stats: Stats, shared_cache: bool) -> "Progress":
        counts = {name: one for name, one in vars(stats).items() if isinstance(one, int)}
        return cls(seconds, counts, shared_cache, stats.slow_paths, stats.user_seconds)

    @classmethod
    def saved(cls, entries: Mapping[str, Any]) -> "Progress":
        """Earlier releases stored neither of the last two."""
        later = entries.get("slow_paths", []), entries.get("user_seconds", 0.0)
        return cls(entries["seconds"], entries["engine"], entries["shared_cache"], *later)

    def entries(self) -> RunMetrics:
        return {
            "seconds": self.seconds,
            "engine": self.engine,
            "shared_cache": self.shared_cache,
            "slow_paths": self.slow_paths,
            "user_seconds": self.user_seconds,
        }

    def plus(self, other: "Progress") -> "Progress":
        engine = dict(self.engine)
        for name, theirs in other.engine.items():
            ours = engine.get(name, 0)
            engine[name] = max(ours, theirs) if name in _SIZES else ours + theirs
        return Progress(
            self.seconds + other.seconds,
            engine,
            self.shared_cache or other.shared_cache,
            list(dict.fromkeys(self.slow_paths + other.slow_paths)),
            self.user_seconds + other.user_seconds,
        )
