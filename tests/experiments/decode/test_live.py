import re
import time

import pytest

from decodelab import live


def dawdling(ids, scores):
    time.sleep(0.02)
    return scores


def test_tokens_a_second_and_the_time_left_show_before_any_prompt_has_ended(command, monkeypatch):
    monkeypatch.setattr(live, "_EVERY", 0.01)
    slow = f"+generation.logits_processor._target_={__name__}.dawdling", "generation.ignore_eos=true"
    status, printed = command("decoding=greedy", "data.limit=2", "generation.max_new_tokens=9", "parity.limit=0", *slow)
    assert status == 0, printed
    assert re.search(r"0/2 prompts \[[\d:]+, [\d,]+ tokens/s, [\d:]+ left\]", printed)
    assert re.search(r"2/2 prompts \[[\d:]+, [\d,]+ tokens/s, 00:00 left\]", printed)


@pytest.mark.parametrize(
    ("finished", "most", "expected"), [(0, None, None), (0, 50, 400), (2, None, 400), (2, 20, 100), (10, 50, 0)]
)
def test_the_tokens_left_follow_the_limit_or_the_prompts_so_far(finished, most, expected):
    assert live.tokens_left(100, finished, 10, most) == expected
