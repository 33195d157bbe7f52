from decodelab.experiments.analysis import load_outputs, load_runs, load_table, paired_test
from tests.scored_runs import save, valued


def test_a_folder_may_be_named_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(tmp_path / "run", valued([1, 3]))
    assert load_outputs("~/run")["mine"].tolist() == [1, 3]
    assert load_runs("~/run")["mine"].tolist() == load_table("~/run")["mine"].tolist() == [2]
    assert paired_test("~/run", "~/run").difference["mine"] == 0
