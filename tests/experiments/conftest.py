import sys
from contextlib import suppress

import pytest

from decodelab import Engine
from decodelab.experiments.runs import engine_cache
from tests.experiments import start_up
from tests.experiments.commands import exit_status
from tests.models import DEVICE, save_text_model

# Its import closes all logging handlers. Inside a test that uses capsys, absl's handler, which comes with rouge-score,
# would then close pytest's own stderr.
with suppress(ImportError):
    import submitit  # noqa: F401


@pytest.fixture(autouse=True)
def quick_start_up(monkeypatch):
    start_up.hasten(monkeypatch)


@pytest.fixture(autouse=True)
def no_graphs_from_another_test():
    """A CUDA graph would replay the code that it was captured from, with or without a planted fault."""
    if DEVICE.type == "cuda":
        engine_cache.unload()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def decoded(monkeypatch):
    """The ids of the requests that reach the engine."""
    ids, generate = [], Engine.generate

    def counted(self, requests, *arguments, **options):
        ids.extend(request.id for request in requests)
        return generate(self, requests, *arguments, **options)

    monkeypatch.setattr(Engine, "generate", counted)
    return ids


@pytest.fixture
def command(tmp_path, monkeypatch, capsys, model_folder):
    """Runs the command line in a fresh folder, on a tiny model. Returns the status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, output_dir="out", model=True):
        flags, overrides = [a for a in arguments if a.startswith("-")], [a for a in arguments if not a.startswith("-")]
        usual = [*[f"model.name={model_folder}"] * model, *([f"output_dir={output_dir}"] if output_dir else [])]
        return exit_status(*flags, *usual, *overrides), "".join(capsys.readouterr())

    return run
