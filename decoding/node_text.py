"""From a place in a node's text to the token that holds it."""

import bisect

from decodelab.decoding.node import Node

UNFINISHED = "\ufffd"  # ends a text whose last token holds only part of a character


def token_at(node: Node, character: int) -> int:
    """The index of the token in which `node.text[character]` begins."""

    def characters_begun(tokens: int) -> int:
        text = node[:tokens].text or ""
        return len(text.rstrip(UNFINISHED)) + text.endswith(UNFINISHED)

    return bisect.bisect_right(range(1, len(node)), character, key=characters_begun)
