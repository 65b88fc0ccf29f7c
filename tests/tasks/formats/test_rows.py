"""Rows of each format become the right task and key."""

import json
import re
from collections import Counter

import pytest

from probe_resume.pipeline.core.errors import InputError
from probe_resume.pipeline.tasks.files import read_rows
from probe_resume.pipeline.tasks.formats.write import write_task_set
from probe_resume.pipeline.tasks.load import list_tasks, load_tasks
from support.shop import shop_row, write_tasks
from support.task_rows import environment_row, harbor_folder, older_row, pro_row, write_files, write_rows

NEWER_COLUMNS = ("image", "eval_script", "log_parser", "eval_type")


@pytest.fixture
def load(tmp_path):
    return lambda row: load_tasks(write_rows(tmp_path / "tasks.jsonl", row))[0]


def pro_scripts(checkout, name=pro_row()["instance_id"]):  # noqa: B008
    write_files(
        checkout / "run_scripts" / name, {"run_script.sh": "#!/bin/bash\r\nrun\r\n", "parser.py": "p"}
    )


@pytest.mark.parametrize(
    ("columns", "tier"),
    [
        ({"difficulty": "<15 min fix"}, "easy"),
        ({"difficulty": "15 min - 1 hour"}, "medium"),
        ({"difficulty": "1-4 hours"}, "hard"),
        ({"difficulty": ">4 hours"}, "hard"),
        ({"difficulty": "> 1 hour"}, "hard"),
        ({"difficulty": "1h30m"}, "hard"),
        ({"difficulty": "30 minutes to 1 hour"}, "medium"),
        ({"difficulty": "30 min - 2 days"}, "hard"),
        ({"difficulty": "2 medium"}, "2 medium"),
        ({"difficulty": " Hard"}, "hard"),
        ({"tier": "Easy"}, "easy"),
        ({"tier": "Phase A"}, "Phase A"),
        ({"difficulty": ""}, "untiered"),
        ({"difficulty": None}, "untiered"),
        ({"difficulty": ">4 hours", "tier": "warm-up"}, "warm-up"),
    ],
)
def test_tier(load, columns, tier):
    assert load(environment_row(**columns)).task.tier == tier


@pytest.mark.parametrize("created", ["2021-05-01T03:28:27Z", "2021/05/01", "1 May 2021", 1619839707000])
def test_labels_are_known_columns_and_the_rows_own(load, created):
    columns = {"Language": "go", "version": 1.5, "fix_commit": "f00d", "labels": '{"Team": "a", "b": null}'}
    task = load(environment_row(repo="acme/shop", difficulty=None, created_at=created, **columns)).task
    assert task.repo == "acme/shop"
    assert task.labels == {
        "language": "go",
        "version": "1.5",
        "date": "2021-05-01",
        "year": "2021",
        "team": "a",
    }
    assert load(environment_row(difficulty=None, labels=["bug"], created_at="01/02/2024")).task.labels == {
        "year": "2024"
    }


def test_labels_of_a_harbor_task(tmp_path):
    metadata = """[metadata]
        category = "games"
        minutes = 5
        tags = ["a"]
        solution_explanation = "Play e4"
        repository_url = "https://user:token@host.example/acme/shop.git"
    """
    [loaded] = load_tasks(str(harbor_folder(tmp_path, metadata)))
    assert (loaded.task.repo, loaded.task.labels) == ("acme/shop", {"category": "games", "minutes": "5"})


@pytest.mark.parametrize("make", [environment_row, older_row, pro_row])
def test_the_task_holds_nothing_of_the_answer(load, tmp_path, make):
    pro_scripts(tmp_path)
    loaded = load(make(hints_text="try vat = 20"))
    assert "test_shop" in str(loaded.key)
    assert not re.search("test_shop|vat = 20|f00d", str(loaded.task))


def test_relative_paths_start_at_the_task_file(tmp_path, monkeypatch):
    rows = [environment_row(kind, base_commit="c0ffee", image="loses") for kind in ("folder", "git")]
    for row in rows:
        row["environment"]["source"] = {row["instance_id"]: "../shop"}
    write_rows(tmp_path / "sets" / "tasks.jsonl", *rows)
    monkeypatch.chdir(tmp_path)
    folder, git = (each.task.environment.source for each in load_tasks("sets/tasks.jsonl"))
    assert (folder.folder, git.git, git.commit) == (tmp_path / "shop", str(tmp_path / "shop"), "c0ffee")


def test_a_patch_keeps_bytes_that_are_not_utf8(tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps(environment_row(patch="+caf\udce9\r\n")))
    assert load_tasks(str(tmp_path / "t.jsonl"))[0].key.reference_patch == b"+caf\xe9\r\n"


@pytest.mark.parametrize("version", ["3.0", 3.0, 3])
def test_an_older_row_gets_its_image_and_script(load, version):
    loaded = load(older_row(version=version))
    assert loaded.task.environment.image == "swebench/sweb.eval.x86_64.django_1776_django-1:latest"
    assert loaded.task.environment.shell_setup.endswith("\nconda activate testbed")
    assert loaded.key.log_parser == "parse_log_django"
    assert "--parallel 1 test_shop\n" in loaded.key.eval_script
    assert "locale-gen" in loaded.key.eval_script


def test_an_older_row_in_another_language_says_what_to_use(load):
    with pytest.raises(InputError, match="SWE-bench/SWE-bench_Multilingual"):
        load(older_row(repo="redis/redis"))


def test_an_image_of_ones_own(load):
    loaded = load(older_row(repo=None, image="shop:1", test_command="pytest"))
    assert loaded.task.environment.image == "shop:1"
    assert (loaded.key.test_command, loaded.key.eval_script) == ("pytest", None)


def test_a_pro_row(load, tmp_path):
    pro_scripts(tmp_path)
    loaded = load(pro_row())
    assert loaded.task.statement == (
        "VAT is wrong.\nFix it.\n\nRequirements:\nIt is 20.\n\nNew interfaces introduced:\nNone."
    )
    assert loaded.task.environment.image == "jefzda/sweap-images:acme.shop-Acme__Shop-abc"
    assert loaded.key.checkout_command == "git checkout f00d -- tests/test_shop.py"
    assert (loaded.key.fail_to_pass, loaded.key.run_script) == (("it's fixed",), b"#!/bin/bash\nrun\n")
    assert load(pro_row(dockerhub_tag="t")).task.environment.image == "jefzda/sweap-images:t"


def test_pro_rows_are_listed_without_their_scripts_but_not_graded(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "rows.jsonl", pro_row())
    assert len(list_tasks(path)) == 1
    with pytest.raises(InputError, match=r"run_scripts/instance_Acme.*SWE-bench_Pro-os"):
        load_tasks(path)
    pro_scripts(tmp_path / "elsewhere")
    monkeypatch.setenv("PROBE_RESUME_PRO_CHECKOUT", str(tmp_path / "elsewhere"))
    assert load_tasks(path)[0].key.parser == b"p"


def test_v2_rows_are_never_graded_as_version_1(load, tmp_path):
    row = pro_row(
        "a", before_repo_set_cmd="git reset --hard c0ffee\ngit apply --verbose /tests/test_patch.patch"
    )
    pro_scripts(tmp_path, "a")
    with pytest.raises(InputError, match=r"V2 row.*v2/tasks/a.*SWE-bench_Pro-os"):
        load(row)
    harbor_folder(tmp_path / "v2" / "tasks" / "a")
    assert load(row).key.kind == "harbor"


def test_a_written_set_reads_back_the_same_from_another_folder(tmp_path):
    pro_scripts(tmp_path)
    own = environment_row("../$(odd) id\n2", patch="+\udcff")
    own["environment"]["source"] = {"folder": "shop"}
    (tmp_path / "rows.json").write_text(json.dumps([own, older_row(), pro_row()]))
    harbor_folder(tmp_path / "harbor" / "a", "[agent]\ntimeout_sec = 1.5")
    harbor_folder(tmp_path / "harbor" / "b", "[environment]\ngpus = 1")
    tasks = load_tasks(str(tmp_path / "rows.json")) + load_tasks(str(tmp_path / "harbor"))
    assert {each.key.kind for each in tasks} == {"listed", "pro", "harbor", "unsupported"}
    write_task_set(tasks, tmp_path / "out" / "deep" / "tasks.jsonl")
    assert load_tasks(str(tmp_path / "out" / "deep")) == tasks


def test_every_real_row_loads(shared_data):
    names = ["swebench/verified.jsonl.gz", "swebench/lite.parquet", "swebench/multilingual.parquet"]
    sets = [list_tasks(str(shared_data / name)) for name in [*names, "pro/rows.jsonl"]]
    assert [len(tasks) for tasks in sets] == [500, 300, 300, 95]
    assert Counter(each.task.tier for each in sets[0]) == {"easy": 194, "medium": 261, "hard": 45}
    assert all(each.key.reference_patch for tasks in sets for each in tasks)
    untargeted = [each.task.instance_id for tasks in sets for each in tasks if not each.key.fail_to_pass]
    assert untargeted == ["tokio-rs__axum-1730"]  # so it is in the published data
    assert not any(each.task.statement.startswith('"') for each in sets[3])


@pytest.mark.parametrize("name", ["verified.jsonl.gz", "lite.parquet"])
def test_real_rows_without_the_newer_columns_get_the_same_steps(shared_data, tmp_path, name):
    def steps(script):
        """Git only shows the state or resets tests there, and the grader does that itself."""
        return {line for line in script.split("\n") if not line.startswith("git ")}

    path = shared_data / "swebench" / name
    rows = [{k: v for k, v in row.items() if k not in NEWER_COLUMNS} for _, row in read_rows(path)]
    older_tasks = load_tasks(write_rows(tmp_path / "older.jsonl", *rows))
    for current, older in zip(load_tasks(str(path)), older_tasks, strict=True):
        assert (older.task, older.key.log_parser) == (current.task, current.key.log_parser)
        assert steps(older.key.eval_script) == steps(current.key.eval_script)


def test_an_archives_path_starts_at_the_task_file(tmp_path):
    row = shop_row(image="docker-archive:images/shop.tar:shop:1", environment=None, test_command="pytest")
    [loaded] = load_tasks(str(write_tasks(tmp_path, row)))
    assert loaded.task.environment.image == f"docker-archive:{tmp_path}/images/shop.tar:shop:1"


@pytest.mark.parametrize("name", ["../../outside", "/outside", "a\0"])
def test_a_written_key_names_no_file_outside_its_folder(tmp_path, name):
    write_task_set(load_tasks(str(harbor_folder(tmp_path / "task"))), tmp_path / "tasks.jsonl")
    row = json.loads((tmp_path / "tasks.jsonl").read_text())
    row["answer_key"]["tests"][name] = ""
    with pytest.raises(InputError, match="is no path inside tests/ or solution/"):
        load_tasks(write_rows(tmp_path / "tasks.jsonl", row))
