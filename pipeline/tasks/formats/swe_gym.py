"""SWE-Gym's rows. They have only SWE-bench's older columns, so their repositories tell them apart.

The test commands are those of SWE-Gym/SWE-Bench-Fork at 242429c. Of its install steps, only the project's
own is kept: the others download what the image already holds.
"""

import re
from pathlib import Path

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.files import Row
from probe_resume.pipeline.tasks.formats.rows import EDITABLE, ListedRow, Recipe, activation_in, testbed
from probe_resume.pipeline.tasks.loaded import LoadedTask

_ONE_PROCESS = "pytest -n0 -rA"
_RECIPES = {
    "bokeh/bokeh": Recipe(install="", test=_ONE_PROCESS),
    "conan-io/conan": Recipe(
        install="", test=_ONE_PROCESS, before=("export PYTHONPATH=${PYTHONPATH:-}:$PWD",)
    ),
    "dask/dask": Recipe(test=f"{_ONE_PROCESS} --color=no"),
    "facebookresearch/hydra": Recipe(test="pytest -rA --tb=long"),
    "getmoto/moto": Recipe(test=_ONE_PROCESS),
    "iterative/dvc": Recipe(),
    "modin-project/modin": Recipe(test=_ONE_PROCESS),
    "pandas-dev/pandas": Recipe(
        install=f"{EDITABLE} --no-build-isolation; python -m pip uninstall -y pytest-qt",
        test="pytest -rA --tb=long",
    ),
    "project-monai/monai": Recipe(install="python setup.py develop"),
    "pydantic/pydantic": Recipe(
        install="", test="pytest -rA --tb=short -vv -o console_output_style=classic --no-header"
    ),
    "python/mypy": Recipe(test=f"{_ONE_PROCESS} -k"),
}


def is_gym(columns: Row) -> bool:
    return str(columns.get("repo")).strip().lower() in _RECIPES


def gym_task(place: str, cells: Row, folder: Path) -> LoadedTask:
    row = ListedRow.read(place, cells)
    if (recipe := _RECIPES.get((row.repo or "").lower())) is None:
        raise InputError(f"{place}: `repo` is none of SWE-Gym's repositories")
    targets = row.test_targets(with_deleted=False)
    if recipe.test.endswith(" -k"):  # mypy's tests are cases in data files
        targets = [" or ".join(re.findall(r"\[case ([^\]\n]+)\]", row.hidden_diff))]
    script = row.conda_script(recipe, targets)
    environment = testbed(folder, row.image_in("xingyaoww", "_s_"), activation_in(script))
    return LoadedTask(task=row.task(environment), key=row.key(script=script, parser=recipe.log_parser))
