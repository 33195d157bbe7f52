"""The HTML pages of runs and comparisons, from the files in experiments/templates/."""

from collections.abc import Iterator
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from decodelab.experiments.runs import traces


def render(template: str, **values: Any) -> Iterator[str]:
    pages = Environment(loader=PackageLoader("decodelab.experiments"), autoescape=True, undefined=StrictUndefined)
    pages.filters["drawn"] = traces.drawn
    return pages.get_template(template).generate(**values)
