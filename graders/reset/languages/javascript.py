"""JavaScript and TypeScript: Jest, Vitest, Mocha, Karma, Jasmine and AVA."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from probe_resume.graders.reset.languages.language import Language, Loading, Read
from probe_resume.graders.reset.shared_settings import (
    blocks,
    parse_json_object,
    restore_json_keys,
    restore_spans,
)

_ENDINGS = (".js", ".cjs", ".mjs", ".ts", ".cts", ".mts", ".jsx", ".tsx", ".json")
_CONFIGS = ("jest.config", "vitest.config", "vitest.workspace", "vite.config", ".mocharc")
_RUNNERS = ("jest", "vitest", "mocha", "karma", "jasmine", "ava", "chai", "expect")
_PACKAGE_KEYS = ["jest", "mocha", "ava", "tap", "scripts/test*", "scripts/pretest*", "scripts/posttest*"]
_VITE_TEST_BLOCK = re.compile(r"""(?<![\w$.])(['"]?)test\1\s*:\s*\{""")

# Settings whose value is a file that the runner loads. Others, such as aliases, may name the source.
_LOADING_KEY = (
    r"\b(?:setupFiles|setupFilesAfterEnv|globalSetup|globalTeardown|testEnvironment|environment|testRunner"
    r"|runner|reporters?|transform|preset|resolver|snapshotSerializers|snapshotResolver|testSequencer"
    r"""|testResultsProcessor|extends|require|file)['"]?\s*:\s*"""
)
_KEY_WITH_BRACKETS = re.compile(rf"{_LOADING_KEY}[\w.]*[\[{{(]")
_KEY_WITH_PLAIN_VALUE = re.compile(rf"""{_LOADING_KEY}(['"][^'"\n]*|(?:-\s+\S+\s*)+|[\w./-]+)""")
_OPTION = re.compile(
    r"(?<![\w-])(?:--(?:require|import|loader|file|config|opts|env|reporters?|setupFiles\w*|globalSetup)|-[rc])"
    r"[= ]+(\S+)"
)
_PROGRAM = re.compile(r"(?:\b(?:node|tsx|ts-node|bash|sh) +|(?:^|[;&|]) *(?=\./))([\w./-]+)")


def _passages(name: str, text: str) -> Iterator[str]:
    if name == "package.json":
        with suppress(ValueError):
            text = restore_json_keys(_PACKAGE_KEYS, text, "{}")  # the runner's part alone
            for script in parse_json_object(text).get("scripts", {}).values():
                yield from _PROGRAM.findall(str(script))
    yield from _OPTION.findall(text)
    yield from _KEY_WITH_PLAIN_VALUE.findall(text)
    with suppress(ValueError):
        for start, end in blocks(_KEY_WITH_BRACKETS, text):
            yield text[start:end].partition(":")[2]


def _runner_dependencies(node_modules: str, read: Read) -> set[str]:
    found: set[str] = set()
    waiting = {f"{node_modules}{name}" for name in _RUNNERS}
    while waiting:
        found |= waiting
        needed: set[str] = set()
        for manifest in read(f"{folder}/package.json" for folder in waiting).values():
            with suppress(ValueError, TypeError):
                needed.update(parse_json_object(manifest).get("dependencies", ()))
        waiting = {f"{node_modules}{name}" for name in needed} - found
    return found


LANGUAGE = Language(
    code=(r"\.(?:[cm]?[jt]sx?|vue|svelte)$",),
    test_names=(r".+\.(?:test|spec)\.[cm]?[jt]sx?", r".+\.snap"),
    runner_settings=(
        r"/(?:jest|vitest|karma|ava)\.(?:conf|config|setup|workspace|projects)\.[\w.]+$",
        r"/(?:\.mocharc\.\w+|mocha\.opts|jasmine\.json|\.taprc|setupTests\.\w+|\.npmrc|\.yarnrc(?:\.yml)?)$",
    ),
    shared_settings={
        r"package\.json": partial(restore_json_keys, _PACKAGE_KEYS),
        r"vite\.config\.[cm]?[jt]s": partial(
            restore_spans, partial(blocks, _VITE_TEST_BLOCK), empty="test: {}"
        ),
    },
    build_settings=(
        r"/(?:package\.json|[jt]sconfig[\w.]*\.json|\.babelrc[\w.]*|\.swcrc|\.pnp\.c?js)$",
        r"/(?:vite|babel|webpack|rollup|postcss)\.config\.[\w.]+$",
    ),
    installed_runner=(
        r"/node_modules/(?:\.bin|@?jest[\w-]*|babel-jest|ts-jest|@?vitest|mocha|karma[\w-]*|jasmine(?:-core)?"
        r"|ava|qunit|expect|chai|should)(?:/|$)",
    ),
    caches=(r"/node_modules/\.(?:vite|vite-temp|vitest|cache/(?:jest|ava|babel-loader|@babel))(?:/|$)",),
    package_folders=(r"/node_modules/",),
    compiled=(r"\.(?:node|wasm|tsbuildinfo)$",),
    loading=Loading(
        applies_to=r"\.(?:[cm]?[jt]sx?|json|ya?ml|sh|opts)$",
        settings_names=(
            "package.json",
            "mocha.opts",
            ".mocharc.yml",
            ".mocharc.yaml",
            ".mocharc.jsonc",
            *(name + ending for name in _CONFIGS for ending in _ENDINGS),
        ),
        passages=_passages,
        imports=r"""\b(?:require|import|from)\s*\(?\s*['"](\.[^'"\n]*)['"]""",
        uses_runner=r"""\b(?:(?:expect|jest|vi|chai)\.\w|(?:before|after)(?:Each|All)\b|mochaHooks)"""
        r"""|['"](?:vitest|chai|@jest/[\w-]+)['"]""",
        alters_runner=r"\bexpect\.(?:extend|addEqualityTesters)\b|\bAssertion\.(?:prototype|overwrite|add)"
        r"|\b(?:assert\.\w+|global(?:This)?\.(?:expect|test|it))\s*=(?!=)",
        endings=(*_ENDINGS, "/index.js", "/index.ts", "/jest-preset.js", "/jest-preset.json"),
    ),
    runner_dependencies=_runner_dependencies,
)
