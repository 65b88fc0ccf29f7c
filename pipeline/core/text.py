"""Making text from models and commands safe to store and short enough to send."""

import re

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def storable(text: str) -> str:
    """JSON can spell NULs and lone surrogates, which arguments of programs and UTF-8 cannot hold."""
    return _UNSTORABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def clip(text: str, length: int) -> str:
    """At most `length` characters: the start and the end, with a mark between them."""
    if len(text) <= length:
        return text
    mark = "\n[... shortened ...]\n"
    kept = max(0, length - len(mark)) // 2
    return text[:kept] + mark + text[len(text) - kept :]
