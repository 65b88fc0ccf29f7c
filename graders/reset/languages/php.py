"""PHP: PHPUnit."""

import re
from functools import partial

from probe_resume.graders.reset.languages.language import Language, Loading
from probe_resume.graders.reset.shared_settings import restore_json_keys

_ATTRIBUTE = r"""\b(?:bootstrap|printerFile|file)\s*=\s*['"]"""
_OPTION = r"--(?:bootstrap|configuration)[= ]|\s-c "
_LOADED = re.compile(rf"""(?:{_ATTRIBUTE}|{_OPTION})([^'"\s]+)""")


def _passages(name: str, text: str) -> list[str]:
    return _LOADED.findall(text)


LANGUAGE = Language(
    code=(r"\.php$",),
    runner_settings=(r"/phpunit\.(?:dist\.)?xml(?:\.dist)?$",),
    shared_settings={r"composer\.json": partial(restore_json_keys, ["autoload-dev", "scripts/test*"])},
    # A fix that adds a class may have to write the autoloader anew.
    build_settings=(r"/composer\.json$", r"/vendor/(?:autoload|composer/\w+)\.php$"),
    installed_runner=(r"/vendor/(?:bin|phpunit|sebastian|mockery)(?:/|$)",),
    toolchain=(r"/etc/php/", r"^/usr/share/php/(?:PHPUnit|SebastianBergmann)/"),
    caches=(r"/\.phpunit\.(?:result\.)?cache(?:/|$)",),
    package_folders=(r"/vendor/",),
    loading=Loading(
        applies_to=r"\.(?:php|xml|dist)$",
        settings_names=("phpunit.xml", "phpunit.xml.dist", "phpunit.dist.xml"),
        passages=_passages,
        imports=r"""\b(?:require|include)(?:_once)?\b[^'"\n]*['"]/?([^'"\n]+)['"]""",
        uses_runner=r"\bPHPUnit\\",
        alters_runner=r"\bnamespace\s+(?:PHPUnit|SebastianBergmann)\b|\bComparator\\Factory\b",
    ),
)
