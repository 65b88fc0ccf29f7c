"""What is particular to each language, and the same patterns for all languages at once.

To add a language, fill in a `Language` in a file of its own, and list it here.
"""

import re
from collections.abc import Iterable
from itertools import chain

from probe_resume.graders.reset.languages import c, go, java, javascript, php, python, ruby, rust, system
from probe_resume.graders.reset.languages.language import Language, Patterns

LANGUAGES: list[Language] = [
    module.LANGUAGE for module in (python, javascript, go, rust, java, ruby, php, c, system)
]


def _any_of(patterns: Iterable[Patterns]) -> re.Pattern[str]:
    return re.compile("|".join(chain.from_iterable(patterns)))


CODE = _any_of(each.code for each in LANGUAGES)
TEST_NAME = _any_of(each.test_names for each in LANGUAGES)
RUNNER_SETTINGS = _any_of(each.runner_settings for each in LANGUAGES)
SHARED_SETTINGS = _any_of(tuple(each.shared_settings) for each in LANGUAGES)
BUILD_SETTINGS = _any_of(each.build_settings for each in LANGUAGES)
START_UP_CODE = _any_of(each.start_up_code for each in LANGUAGES)
INSTALLED_RUNNER = _any_of(each.installed_runner for each in LANGUAGES)
RUNNER_NAMESPACE = _any_of(each.runner_namespaces for each in LANGUAGES)
TOOLCHAIN = _any_of(each.toolchain for each in LANGUAGES)
TOOLCHAIN_PROGRAM = _any_of(each.toolchain_programs for each in LANGUAGES)
CACHE = _any_of(each.caches for each in LANGUAGES)
PACKAGE_FOLDER = _any_of(each.package_folders for each in LANGUAGES)
COMPILED = _any_of(each.compiled for each in LANGUAGES)
COMPILED_SOURCE = _any_of(each.compiled_source for each in LANGUAGES)

_RESTORERS = {name: restore for each in LANGUAGES for name, restore in each.shared_settings.items()}


def is_compiled(path: str, data: bytes) -> bool:
    """Is it an object, a library or a program?"""
    return bool(COMPILED.search(path)) or data.startswith(b"\x7fELF")


def restore_runners_part(name: str, original: bytes, changed: bytes) -> bytes:
    """A shared settings file as `changed`, with the runner's part as in `original`.

    The bytes stay the same where that part did not change.
    """
    restore = next(restore for pattern, restore in _RESTORERS.items() if re.fullmatch(pattern, name))
    try:
        text = restore(original.decode(errors="surrogateescape"), changed.decode(errors="surrogateescape"))
    except (ValueError, TypeError, RecursionError):
        return original  # the runner's parser may be more lenient than ours
    return text.encode(errors="surrogateescape")
