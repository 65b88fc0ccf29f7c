"""Whether a task's statement gives a name or a string, in any form that a programmer would follow."""

import re

_WORD_OF_A_NAME = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_PART = re.compile(r"[^/#?=&:;]+")  # of a route, a path, a selector or a header
_KIND = r"(?:param(?:eter)?|arg(?:ument)?|kwarg|keyword|option|flag|field|attribute|property|setting)s?"


class Statement:
    """What an agent is told about its task."""

    def __init__(self, text: str) -> None:
        self._lines = text.splitlines()
        # It may show a string as it is typed or as it is printed.
        self._text = " ".join([*text.split(), *re.sub(r"\\(\W)", r"\1", text).split()])
        self._names = set(map(_words_of, re.findall(r"[\w-]+", text)))

    def gives(self, text: str) -> bool:
        """As it is or, for a name, in another convention: `--max-sum` gives `max_sum` and `maxSum`."""
        if has_words(self._text, text):
            return True
        words = _words_of(text)
        is_name = re.fullmatch(r"[A-Za-z][\w-]*", text) and (len(words) > 1 or text.isupper())
        return bool(is_name) and words in self._names

    def lacks(self, text: str) -> str:
        """What of a string is not given: nothing, the one part of it that is not, or else all of it."""
        if self.gives(text):
            return ""
        if " " in text:
            return text
        unknown = [part for part in _PART.findall(text) if not self.gives(part)]
        return text if len(unknown) > 1 else "".join(unknown)

    def gives_parameter(self, name: str) -> bool:
        """Whether it shows an everyday word as code, or calls it a parameter."""
        as_code = rf"""\b{name}\s*(?:=|:\s*\w)|[`'"*(-]{name}[`'"*,)]|--{name}\b|, {name}[,)]"""
        in_words = rf"\b{name} (?:\w+ )?{_KIND}\b|\b{_KIND},? (?:called |named )?{name}\b"
        return bool(re.search(f"{as_code}|{in_words}", self._text, re.IGNORECASE))

    def has_together(self, first: str, second: str) -> bool:
        """Whether one of its lines has both words."""
        return any(has_words(line, first) and has_words(line, second) for line in self._lines)


def has_words(text: str, part: str) -> bool:
    """Whether `text` holds `part` as whole words. The full stop that ends a sentence need not be given."""
    part = re.sub(r"\s+", " ", part).rstrip(".:,")
    start, end = (r"\b" if re.match(r"\w", edge) else "" for edge in (part[:1], part[-1:]))
    return part in text and bool(re.search(start + re.escape(part) + end, text))


def _words_of(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD_OF_A_NAME.findall(name))
