"""SWE-bench's own rows, and rows that users write with its columns."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.columns import Structured, Word, unix_script
from probe_resume.pipeline.tasks.files import Row
from probe_resume.pipeline.tasks.formats.environment_column import EnvironmentColumn
from probe_resume.pipeline.tasks.formats.rows import (
    EDITABLE,
    IMAGE_SHELL,
    ListedRow,
    Recipe,
    activation_in,
    testbed,
)
from probe_resume.pipeline.tasks.loaded import LoadedTask

_UTF8_LOCALE = ("export LANG=en_US.UTF-8", "export LC_ALL=en_US.UTF-8", "export LANGUAGE=en_US:en")
# Steps that current rows add for single tasks.
_LAST_STEPS = {
    "astropy__astropy-8707": ("python -m pip install -q 'pytest<7.2'",),
    "astropy__astropy-8872": ("export SETUPTOOLS_USE_DISTUTILS=stdlib",),
}
_AT_EVERY_VERSION = {
    "marshmallow-code/marshmallow": Recipe("parse_log_marshmallow", f"{EDITABLE}[dev]"),
    "matplotlib/matplotlib": Recipe("parse_log_matplotlib"),
    "pallets/flask": Recipe("parse_log_flask"),
    "psf/requests": Recipe("parse_log_requests", "python -m pip install ."),
    "pvlib/pvlib-python": Recipe("parse_log_pvlib", f"{EDITABLE}[all]"),
    "pydata/xarray": Recipe("parse_log_xarray"),
    "pydicom/pydicom": Recipe("parse_log_pydicom"),
    "pylint-dev/astroid": Recipe("parse_log_astroid"),
    "pylint-dev/pylint": Recipe("parse_log_pylint"),
    "pytest-dev/pytest": Recipe("parse_log_pytest"),
    "pyvista/pyvista": Recipe("parse_log_pyvista"),
    "scikit-learn/scikit-learn": Recipe(
        "parse_log_scikit", "python -m pip install -v --no-use-pep517 --no-build-isolation -e ."
    ),
    "sphinx-doc/sphinx": Recipe("parse_log_sphinx", f"{EDITABLE}[test]", "tox --current-env -epy39 -v --"),
    "sqlfluff/sqlfluff": Recipe("parse_log_sqlfluff"),
    "sympy/sympy": Recipe(
        "parse_log_sympy",
        test="PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose",
    ),
}


class _Assets(BaseModel):
    """Multimodal's binary files, which a row names and does not hold."""

    patch: list[object] | None = None
    test_patch: list[object] | None = None


class _Row(ListedRow):
    environment: Annotated[EnvironmentColumn | None, Structured] = None
    test_command: Word | None = None
    eval_script: str | None = None
    image_assets: Annotated[_Assets | None, Structured] = None


def swebench_task(place: str, cells: Row, folder: Path) -> LoadedTask:
    row = _Row.read(place, cells)
    if row.environment:
        task = row.task(row.environment.built(place, folder, row.base_commit))
        return LoadedTask(task=task, key=row.key(command=row.environment.test_command, parser=row.log_parser))
    if not (row.image and (row.test_command or row.eval_script)):
        row = _completed(place, row)
    script = unix_script((row.eval_script or "").encode()).decode()
    shell = activation_in(script) or (IMAGE_SHELL if row.test_command else "")
    environment = testbed(folder, row.image_in("swebench"), shell)
    if (assets := row.image_assets) and (assets.patch or assets.test_patch):
        why = "Not supported: its tests need binary files that `image_assets` names and does not hold."
        return row.excluded(environment, why)
    key = row.key(command=row.test_command, script=script, parser=row.log_parser)
    return LoadedTask(task=row.task(environment), key=key)


def _completed(place: str, row: _Row) -> _Row:
    """With the eval script and the log parser that rows lacked before version 5 of SWE-bench's harness."""
    if (recipe := _recipe(row)) is None:
        lacks = "`eval_script` or `test_command`" if row.image else "`environment` or `image`"
        current = "SWE-bench/SWE-bench_Multimodal" if row.image_assets else "SWE-bench/SWE-bench_Multilingual"
        raise InputError(
            f"{place}: missing {lacks}. Older SWE-bench rows work for its Python repositories only; "
            f"for the others, use a current copy, such as {current}."
        )
    if not (row.base_commit and row.version):
        raise InputError(f"{place}: missing `{'version' if row.base_commit else 'base_commit'}`")
    script = row.conda_script(recipe, row.test_targets(), _LAST_STEPS.get(row.instance_id, ()))
    return row.model_copy(
        update={"eval_script": row.eval_script or script, "log_parser": row.log_parser or recipe.log_parser}
    )


def _recipe(row: _Row) -> Recipe | None:
    """For SWE-bench's Python repositories: the test and dev splits, and so Verified and Lite."""
    # A version saved as a number is harmless: only Django's 1.9 needs more than its size.
    release = row.release
    match row.repo:
        case "astropy/astropy":
            classic = " -vv -o console_output_style=classic --tb=no" if release < (3,) else ""
            return Recipe("parse_log_astropy", f"{EDITABLE}[test] --verbose", f"pytest -rA{classic}")
        case "django/django":
            return _django(release)
        case "matplotlib/matplotlib" if release < (3,):
            return Recipe("parse_log_matplotlib", "python setup.py build; python setup.py install")
        case "matplotlib/matplotlib" if release >= (3, 8):
            return Recipe("parse_log_matplotlib", "python -m pip install --no-build-isolation -e .[dev]")
        case "mwaskom/seaborn":
            extra = "[dev]" if release >= (0, 12) else ""
            return Recipe("parse_log_seaborn", EDITABLE + extra, "pytest --no-header -rA")
    return _AT_EVERY_VERSION.get(row.repo or "")


def _django(release: tuple[int, ...]) -> Recipe:
    test = "./tests/runtests.py --verbosity 2"
    if release != (1, 9):
        test += " --settings=test_sqlite --parallel 1"
    if release < (3,):
        locale = (*_UTF8_LOCALE, "export PYTHONIOENCODING=utf8")
        return Recipe("parse_log_django", "python setup.py install", test, locale)
    generate = "sed -i '/en_US.UTF-8/s/^# //g' /etc/locale.gen && locale-gen"
    return Recipe("parse_log_django", EDITABLE, test, (generate, *_UTF8_LOCALE) if release < (4,) else ())
