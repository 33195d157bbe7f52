"""A metric that scores many prompts at once."""

import json

import pytest

from decodelab.experiments.config.errors import UsageError
from decodelab.experiments.metrics import Metric
from decodelab.experiments.scoring.scorer import Scorer


class Sizes(Metric):
    def __init__(self, lost=0):
        self.lost = lost

    def batch(self, items):
        return [None if item.id == "1" else 1000 * len(items) + int(item.id) for item in items[self.lost :]]


def scored(folder, **arguments):
    lines = [
        {"id": str(n), "prompt": "", "outputs": [{}] * (n != 2), "references": [], "record": {}, "stats": {}}
        for n in range(260)
    ]
    Scorer({"sizes": {"_target_": f"{__name__}.Sizes", **arguments}}).save(folder, {"config": {}}, lines)
    return [json.loads(line)["sizes"] for line in (folder / "scores.jsonl").read_text().splitlines()]


def test_each_prompt_gets_its_own_number_from_a_batch_without_the_failed_ones(tmp_path):
    assert scored(tmp_path) == [255000, None, None, *range(255003, 255256), *range(4256, 4260)]


def test_a_wrong_count_or_a_metric_without_either_method_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"on prompts 0 to 255: .*254 results for 255 items"):
        scored(tmp_path, lost=1)
    with pytest.raises(TypeError, match=r"must define statistics\(item\) or batch\(items\)"):
        Scorer({"none": {"_target_": "decodelab.experiments.metrics.Metric"}})
