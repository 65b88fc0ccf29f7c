"""Runs in the grading fork, on Python 3.6 or later, under another package name.

Every interpreter there loads this file as it starts, so it only waits for a runner to be imported.
"""

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(os.path.dirname(__file__))
_open = open  # tests replace it
ADAPTERS = {
    "unittest": "for_unittest",
    "pytest": "for_pytest",
    "doctest": "for_unittest",
    "unittest.mock": "for_unittest",
    "mock.mock": "for_unittest",
    "sympy.testing.runtests": "for_sympy",
    "sympy.testing.pytest": "for_sympy",
    "sympy.utilities.runtests": "for_sympy",
    "sympy.utilities.pytest": "for_sympy",
}


class Guard:
    """Surrounds the listener's own work. A crash there is reported to the host, and fails no test."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: "Any", error: "Any", trace: "Any") -> bool:
        if not isinstance(error, Exception):
            return False
        with _open(f"{FOLDER}/crashes", "a") as file:
            print(ascii(error), "in", trace.tb_frame.f_code.co_name, file=file)
        return True


class RunnerFinder:
    """Attaches an adapter as soon as its runner has loaded, before other code can touch the runner."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in ADAPTERS:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = AttachingLoader(spec.loader, ADAPTERS[name])
        return spec


class AttachingLoader:
    def __init__(self, loader: "Any", adapter: str) -> None:
        self._loader = loader
        self._adapter = adapter

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        with Guard():
            __import__(f"{__name__}.{self._adapter}", fromlist=["attach"]).attach(module)


def start() -> None:
    sys.meta_path.insert(0, RunnerFinder())
    if os.path.exists(f"{FOLDER}/reads"):
        __import__(f"{__name__}.reads")
