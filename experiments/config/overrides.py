"""Values spelt in Hydra's override grammar, so that each reaches the config with its content and type."""

import re
from collections.abc import Mapping

from hydra.core.override_parser.types import Quote, QuotedString

_WORD = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_/][\w./-]*", re.IGNORECASE | re.ASCII)


def spell(value: object) -> str:
    if isinstance(value, str):
        # OmegaConf reads `${` as an interpolation, unless an odd number of backslashes precedes it.
        text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
        return text if _WORD.fullmatch(text) else QuotedString(text, Quote.double).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(spell, value)) + "]"
    return "null" if value is None else str(value).lower()
