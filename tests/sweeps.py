"""Wide sweeps, of which `make test` runs a few cases and `make test-all` the rest."""

import pytest


def sweep(cases, quick):
    """The cases for `parametrize`, with all but those in `quick` marked as extended."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.extended) for case in cases]
