"""The tutorial's strategy. test_docs.py runs its page, and test_notebooks.py its notebook."""

import re
from pathlib import Path

import nbformat
import pytest
import torch

from decodelab import Engine
from examples.sibling_beam import SiblingBeam
from tests.models import DEVICE, shared

ROOT = Path(__file__).parents[1]


def by_the_paper(model, prompt, width, penalty, limit, eos):
    """Without a cache, and with every token as a candidate."""
    beams, done = [([], 0.0)], []
    while beams:
        candidates = []
        for tokens, total in beams:
            with torch.no_grad():
                logprobs = model(torch.tensor([prompt + tokens], device=DEVICE)).logits[0, -1].log_softmax(0).tolist()
            for rank, token in enumerate(sorted(range(len(logprobs)), key=lambda token: -logprobs[token])):
                candidates.append((total + logprobs[token] - penalty * rank, [*tokens, token], total + logprobs[token]))
        kept = [rest for _, *rest in sorted(candidates, reverse=True)[: width - len(done)]]
        beams = [(tokens, total) for tokens, total in kept if tokens[-1] not in eos and len(tokens) < limit]
        done += [(total / len(tokens), tokens) for tokens, total in kept if (tokens, total) not in beams]
    return sorted(done, reverse=True)


def test_it_follows_the_paper(pace):
    model, prompts, eos, found = shared(), [[1, 2], [3], [7, 8, 9]], [4, 5], []
    for penalty in 0, 1:
        results = Engine(model).generate(prompts, SiblingBeam(4, penalty, 4), max_new_tokens=6, eos_token_id=eos)
        found.append([[(pytest.approx(o.score, abs=1e-4), o.token_ids) for o in result.outputs] for result in results])
        assert found[-1] == [by_the_paper(model, prompt, 4, penalty, 6, eos) for prompt in prompts]
    assert [[tokens for _, tokens in one] for one in found[0]] != [[tokens for _, tokens in one] for one in found[1]]


def test_the_page_and_the_notebook_hold_the_example_and_the_same_first_version():
    example = (ROOT / "examples" / "sibling_beam.py").read_text(encoding="utf-8")
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    blocks = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class SiblingBeam" in block]
    cells = [cell.source for cell in nbformat.read(ROOT / "notebooks" / "5_tutorial.ipynb", 4).cells]
    classes = [
        cell.removeprefix("%%writefile sibling_beam.py\n") + "\n" for cell in cells if "class SiblingBeam" in cell
    ]
    assert blocks == classes == [blocks[0], example]
    assert len(example.splitlines()) <= 30

    swept = re.findall(r'^(?:sweep|keys) = "(.*)"', "\n".join(cells), re.MULTILINE)
    assert [f" {keys} " in page for keys in swept] == [True, True]


def test_the_notebook_on_programs_holds_the_guides_code():
    page = (ROOT / "docs" / "programs.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)\n```", re.sub(r'"HuggingFaceTB/\S+"', "model", page), re.DOTALL)
    notebook = nbformat.read(ROOT / "notebooks" / "6_programs.ipynb", 4)
    cells = [cell.source.removeprefix("%%writefile best_lines.py\n") for cell in notebook.cells]
    assert [cell for cell in cells if cell in blocks] == blocks != []
