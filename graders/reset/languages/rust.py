"""Rust: `cargo test` and nextest."""

from functools import partial

from probe_resume.graders.reset.languages.language import Language
from probe_resume.graders.reset.shared_settings import restore_toml_keys

# Not dev-dependencies: a fix may bring tests of its own, inside the source, that need a new one.
_CARGO_KEYS = ["test", "package/autotests", "lib/test", "lib/doctest", "lib/harness", "profile/test"]

_CODE = (r"\.rs$",)

LANGUAGE = Language(
    code=_CODE,
    compiled_source=_CODE,
    runner_settings=(r"/\.cargo/config(?:\.toml)?$", r"/\.config/nextest\.toml$"),
    shared_settings={r"Cargo\.toml": partial(restore_toml_keys, _CARGO_KEYS)},
    build_settings=(r"/(?:Cargo\.toml|build\.rs|rust-toolchain(?:\.toml)?)$",),
    toolchain=(r"/\.?rustup/",),
    package_folders=(r"/\.?cargo/(?:registry|git)/",),
    compiled=(r"\.(?:rlib|rmeta)$",),
)
