import re
from pathlib import Path

import pytest

import decodelab
from decodelab.engine.inputs.options import OPTION_NAMES

ROOT = Path(__file__).parents[1]
FILES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in FILES}


@pytest.mark.hub
@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if "```python" in text))
def test_the_examples_run_without_a_failed_request(page, monkeypatch):
    """A page's results are those that it names, since check_strategy fails some on purpose; or else all of them."""
    names, returned, generate = {"__name__": __name__}, [], decodelab.Engine.generate

    def recorded(*arguments, **options):
        returned.extend(results := generate(*arguments, **options))
        return results

    monkeypatch.setattr(decodelab.Engine, "generate", recorded)
    for example in re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL):
        exec(example, names)
    values = [item for value in names.values() for item in (value if isinstance(value, list) else [value])]
    named = [value for value in values if isinstance(value, decodelab.Result)]
    assert {result.error for result in named or returned} == {None}


def test_every_public_name_and_option_is_in_the_manual():
    manual = "\n".join(PAGES.values())
    assert [name for name in (*decodelab.__all__, *OPTION_NAMES) if not re.search(rf"\b{name}\b", manual)] == []


def anchors(text):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", text, flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*\]\([^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target.read_text(encoding="utf-8")), f"{file}#{anchor}"


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/contributing.md"])
def test_every_file_that_a_page_for_contributors_names_exists(page):
    named = re.findall(r"`([\w/]+/(?:\w+\.\w+)?)`", PAGES[page])
    assert named
    assert [
        name for name in named if not any((ROOT / top / name).exists() for top in ("", "engine", "experiments"))
    ] == []
