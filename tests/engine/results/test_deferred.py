import copy
import dataclasses
import pickle

import pytest

from decodelab.engine.results.deferred import deferrable, deferred


@deferrable("text")
@dataclasses.dataclass(frozen=True)
class Note:
    text: str = "none"


def test_a_deferred_value_is_computed_at_its_first_reading_only():
    calls = []
    note = Note(deferred(lambda: calls.append(1) or "made"))
    assert calls == []
    assert (note.text, note.text, calls) == ("made", "made", [1])


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, dataclasses.replace, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_has_the_value(clone):
    assert clone(Note(deferred(lambda: "made"))) == Note("made")


def test_the_field_keeps_its_default_and_stays_frozen():
    assert dataclasses.asdict(Note()) == {"text": "none"}
    with pytest.raises(dataclasses.FrozenInstanceError):
        Note().text = "other"
