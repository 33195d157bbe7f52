import pytest

from tests import faults
from tests.models import byte_tokenizer

pytest.importorskip("lm_eval")
pytestmark = pytest.mark.extended


@pytest.fixture
def words(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "words")
    return "model.name=words", "benchmark.repeats=1"


def test_each_kind_of_request_stands_beside_hflms_best_batch_size(shortened, words):
    status, printed, rows = shortened("H1,H2,H3,H4", *words)
    assert status == 0, printed
    assert list(rows) == ["H1", "H2", "H3", "H4"]
    for row in rows.values():
        assert list(row["hflm_seconds"]) == ["2", "1"]
        assert row["speedup"] == min(row["hflm_seconds"].values()) / row["ours"]["seconds"]


def test_a_wrong_answer_does_not_count(shortened, words, monkeypatch):
    faults.shifted_position(monkeypatch)
    status, _, rows = shortened("H1,H2", *words, "benchmark.peers=[]")
    assert status == 1
    assert [(row["right"], row["speedup"]) for row in rows.values()] == [(False, None)] * 2
