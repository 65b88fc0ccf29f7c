"""C and C++, and projects in any language whose tests are started by make or CMake."""

import re

from probe_resume.graders.reset.languages.language import Language, Loading

_TEST_RECIPE = re.compile(r"(?m)^[\w.-]*(?:test|check)[\w.-]*\s*:.*\n((?:\t.*\n?)+)")
_SCRIPT = re.compile(r"(?m)(?:^\t[@-]*|[;&|] *)(?:(?:ba)?sh +)?([\w./-]+\.sh)\b")


def _passages(name: str, text: str) -> list[str]:
    """The shell scripts that a Makefile's test targets start."""
    return _SCRIPT.findall("".join(_TEST_RECIPE.findall(text)))


_CODE = (r"\.[ch](?:c|pp|xx)?$",)

LANGUAGE = Language(
    code=_CODE,
    compiled_source=_CODE,
    build_settings=(
        r"/(?:(?:GNUm|M|m)akefile(?:\.am|\.in)?|CMakeLists\.txt|meson\.build|configure(?:\.ac)?)$",
        r"\.(?:mk|cmake)$",
    ),
    toolchain_programs=(r"^/usr/(?:local/)?include/(?:assert\.h$|(?:gtest|gmock|catch2|doctest)/)",),
    compiled=(r"\.(?:o|a|lo|so[.\d]*)$",),
    loading=Loading(
        applies_to=r"\.sh$",
        settings_names=("Makefile", "makefile", "GNUmakefile"),
        passages=_passages,
        imports=r"(?m)^[ \t]*(?:source|\.) +([\w./-]+)",
        uses_runner=r"(?!)",  # make has no interface for them to call
        alters_runner=r"(?!)",
    ),
)
