import json

import pytest

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.load import load_tasks
from probe_resume.pipeline.tasks.predictions import load_predictions
from probe_resume.pipeline.tasks.selection import TaskOptions
from support.task_rows import environment_row, write_rows

ROWS = [
    {"instance_id": "shop-1", "model_name_or_path": "m", "model_patch": " \n+é\r\n"},
    {"instance_id": "shop-2", "model_name_or_path": "m", "model_patch": None},
]


@pytest.fixture
def read(tmp_path):
    tasks = write_rows(tmp_path / "tasks.jsonl", environment_row("shop-1"), environment_row("shop-2"))

    def read(content, only=()):
        (tmp_path / "mine.txt").write_text(content if isinstance(content, str) else json.dumps(content))
        options = TaskOptions(only=only)
        found = load_predictions(tmp_path / "mine.txt", load_tasks(tasks, options), options)
        return [(name, model, patch) for model, patches in found.items() for name, patch in patches.items()]

    return read


@pytest.mark.parametrize(
    "content",
    [
        ROWS,
        "\n".join(map(json.dumps, ROWS)),
        {row["instance_id"]: row for row in ROWS},
        {row["instance_id"]: {"model_name_or_path": "m", "model_patch": row["model_patch"]} for row in ROWS},
        [{"instance_id": row["instance_id"], "prefix": "m", "patch": row["model_patch"]} for row in ROWS],
        'instance_id,model_name_or_path,model_patch\nshop-1,m," \n+é\r\n"\nshop-2,m,\n',
    ],
)
def test_every_form(read, content):
    assert read(content) == [("shop-1", "m", " \n+é\r\n".encode()), ("shop-2", "m", b"")]


def test_several_models(read):
    assert [model for _, model, _ in read([ROWS[0], ROWS[0] | {"model_name_or_path": "n"}])] == ["m", "n"]


def test_a_file_that_names_no_model_lends_its_own_name(read):
    assert read([{"instance_id": "shop-1", "patch": "p"}]) == [("shop-1", "mine", b"p")]


@pytest.mark.parametrize("patches", [(None, "p"), ("p", None), ("", None, "p", "\n")])
def test_a_real_patch_wins_over_empty_ones_for_the_same_task(read, patches):
    assert read([ROWS[0] | {"model_patch": patch} for patch in patches]) == [("shop-1", "m", b"p")]


def test_only_passes_over_other_tasks(read):
    assert read([*ROWS, ROWS[0] | {"instance_id": "unknown"}], ["shop-2"]) == [("shop-2", "m", b"")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS, ROWS[0]], "row 3: duplicate prediction of 'm' for 'shop-1', also at .*row 1"),
        ([ROWS[0] | {"instance_id": "shop_2"}], "row 1: no task has the id 'shop_2'. Did you mean 'shop-2'"),
        ([{"instance_id": "shop-1", "diff": "p"}], "row 1: missing `model_patch`"),
        ([ROWS[0] | {"model_patch": 0}], "row 1: `model_patch`"),
        ([ROWS[0] | {"model_name_or_path": ""}, ROWS[1]], "row 1: no `model_name_or_path`"),
        ([environment_row()], "a task row"),
        ([], "holds no predictions"),
    ],
)
def test_bad_input(read, rows, message):
    with pytest.raises(InputError, match=message):
        read(rows)
