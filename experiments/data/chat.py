"""Whether a run's prompts go through a chat template, and what the template is told."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from decodelab.experiments.config.settings import ModelSettings

_FOR_CHAT = ("chat_template_kwargs", "continue_final_message")
_DIRECTIVES = "aAbBcCdDeFgGhHIjmMnpRStTuUVwWxXyYzZ"
# It hides transformers' function of this name. A template's arguments can only be plain data, so the run's date comes
# as the text of each directive.
_CLOCK = (
    "{% macro strftime_now(format) %}{% for piece in format.split('%%') %}{% set found = namespace(text=piece) %}"
    "{% for code, text in decodelab_date.items() %}{% set found.text = found.text.replace(code, text) %}{% endfor %}"
    "{{ found.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


def why_no_template(model: ModelSettings, tokenizer: Any, options: Mapping[str, Any]) -> str | None:
    """None if the prompts go through one."""
    if not model.chat_template:
        return "model.chat_template is false"
    given = (options.get("chat_template_kwargs") or {}).get("chat_template")
    return None if given or getattr(tokenizer, "chat_template", None) else f"{model.name} has no chat template"


def check_plain(options: Mapping[str, Any], cause: str) -> None:
    """For prompts that go through no template, for this cause."""
    for name in _FOR_CHAT:
        if value := options.get(name):
            held = f" ({', '.join(value)})" if isinstance(value, Mapping) else ""
            raise ValueError(f"{name}{held} is for a chat template, and {cause}")


def stop_clock(tokenizer: Any) -> None:
    """From now on its templates take the time from `dated` options."""
    if isinstance(templates := getattr(tokenizer, "chat_template", None), Mapping):
        tokenizer.chat_template = {name: _with_clock(template) for name, template in templates.items()}
    elif templates:
        tokenizer.chat_template = _with_clock(templates)


def dated(options: Mapping[str, Any], date: datetime) -> dict[str, Any]:
    spelt = {f"%{letter}": date.strftime(f"%{letter}") for letter in _DIRECTIVES}
    spelt |= {f"%-{directive[1]}": text.lstrip("0 ") or "0" for directive, text in spelt.items()}
    arguments = {**(options.get("chat_template_kwargs") or {}), "decodelab_date": spelt}
    if isinstance(template := arguments.get("chat_template"), str):
        arguments["chat_template"] = _with_clock(template)
    return {**options, "chat_template_kwargs": arguments}


def _with_clock(template: str) -> str:
    return _CLOCK + template if "strftime_now" in template else template
