"""Choosing among a set's tasks."""

import json

import pytest

import probe_resume
from probe_resume import InputError
from support.task_rows import environment_row, older_row, write_files, write_rows

SHOP, CART = [f"acme__shop-{n}" for n in range(1, 7)], [f"zeta__cart-{n}" for n in range(1, 5)]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        environment_row(name, repo="Acme/Shop", tier="easy" if name < SHOP[2] else "hard") for name in SHOP
    ]
    rows += [environment_row(name, repo="zeta/cart", tier="easy") for name in CART]
    return write_rows(tmp_path / "tasks.jsonl", *rows)


def ids(source, **options):
    return [task.instance_id for task in probe_resume.load(source, **options)]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"only": [CART[1], SHOP[0]]}, [SHOP[0], CART[1]]),
        ({"only": CART[1]}, [CART[1]]),
        ({"only": {"*cart*"}, "skip": ["*-[23]"]}, [CART[0], CART[3]]),
        ({"tier": "Hard"}, SHOP[2:]),
        ({"tier": ["easy"], "repo": ["acme/shop"]}, SHOP[:2]),
        ({"repo": "cart"}, CART),
        ({"repo": ["zeta/*", "shop"]}, SHOP + CART),
        ({"tier": "hard", "limit": 3}, SHOP[2:5]),
        ({"limit": 4, "shard": "2/2"}, [SHOP[1], SHOP[3]]),
        ({"sample": 99}, SHOP + CART),
    ],
)
def test_options_combine_and_keep_the_sets_order(source, options, kept):
    assert ids(source, **options) == kept


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# mine\r\n\r\nacme__shop-2 \r\nzeta__*-1\r\n",
        '"acme__shop-2"\n"zeta__cart-1"',
        '["acme__shop-2", "zeta__cart-1"]',
        "Instance ID\nacme__shop-2\nzeta__cart-1\n",
        "Failures\n\nNote;Instance ID\nslow;acme__shop-2\n;zeta__cart-1\n;\n",
        '{"instance_id": "acme__shop-2", "trial": 0}\n{"instance_id": "zeta__cart-1"}',
    ],
)
def test_a_file_of_ids(source, tmp_path, text):
    write_files(tmp_path, {"ids": text})
    assert ids(source, only="@ids") == [SHOP[1], CART[0]]
    assert len(ids(source, skip="@ids")) == 8


def test_an_id_is_itself_before_it_is_a_pattern_or_a_file(tmp_path):
    path = write_rows(tmp_path / "t.jsonl", *map(environment_row, ["a[1]", "a1", "@b"]))
    assert ids(path, only=["a[1]", "@b"]) == ["a[1]", "@b"]


def test_a_sample_depends_on_the_seed_and_the_ids_alone(source, tmp_path):
    backwards = write_rows(tmp_path / "back.jsonl", *map(environment_row, reversed(SHOP + CART)))
    drawn = ids(source, sample=4, seed=1)
    assert len(drawn) == 4
    assert ids(backwards, sample=4, seed=1) == drawn[::-1]
    assert set(drawn) < set(ids(source, sample=5, seed=1))
    assert {name for seed in range(8) for name in ids(source, sample=4, seed=seed)} == {*SHOP, *CART}


def test_shards_divide_what_the_other_options_keep(source):
    shards = [ids(source, sample=7, shard=f"{index}/3") for index in (1, 2, 3)]
    assert [len(shard) for shard in shards] == [3, 2, 2]
    assert sorted(name for shard in shards for name in shard) == ids(source, sample=7)


def test_a_shard_with_no_prediction_still_counts_against_the_model(source, tmp_path, cache):
    write_rows(tmp_path / "mine.jsonl", {"instance_id": SHOP[0], "model_patch": "p"})
    probe_resume.grade(source, "mine.jsonl", "out", limit=2, shard="2/2", cache=cache)
    [result] = probe_resume.read_results(tmp_path / "out")
    assert (result.instance_id, result.model, result.reason) == (SHOP[1], "mine", "no_prediction")


def test_tier_goes_by_the_manifest(source, tmp_path):
    write_files(tmp_path, {"m.json": json.dumps({"tiers": {CART[0]: "hard"}})})
    assert ids(source, tiers="m.json", tier="hard") == [CART[0]]
    write_files(tmp_path, {"m.json": json.dumps({"labels": {CART[0]: {"kind": "run"}}})})
    assert ids(source, tiers="m.json", tier="hard") == SHOP[2:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"only": "acme__shop1"},
            "no task has the id 'acme__shop1' given to --only. Did you mean 'acme__shop-1'",
        ),
        ({"only": "acme__shop-1,acme__shop-2"}, "Repeat --only"),
        ({"skip": "django*"}, r"'django\*' given to --skip"),
        ({"only": "@some"}, "'other' listed in some"),
        ({"only": "@absent"}, "absent: No such file"),
        ({"only": "@empty"}, "lists no ids"),
        ({"tier": "medium"}, "They have: easy, hard"),
        ({"repo": "shops"}, "They have: Acme/Shop, zeta/cart"),
        ({"tier": "hard", "repo": "cart"}, "leave none"),
        ({"skip": "*"}, "leave none"),
        ({"shard": "0/2"}, "--shard: write I/N"),
        ({"shard": "3/2"}, "--shard: write I/N"),
        ({"limit": 0}, "--limit"),
        ({"seed": 3}, "--seed goes with --sample"),
        ({"image_template": ""}, "it is empty"),
        ({"image_template": "{image.__class__}"}, "its fields can be"),
    ],
)
def test_a_slip_is_named(source, tmp_path, options, message):
    write_files(tmp_path, {"some": f"{SHOP[0]}\nother", "empty": "\n"})
    with pytest.raises(InputError, match=message):
        ids(source, **options)
    assert len(ids(source, skip="@some")) == 9


@pytest.mark.parametrize(
    ("template", "image"),
    [
        ("mirror.example/{image}", "mirror.example/hub.example:5000/sets/shop:2"),
        ("mirror.example/{path}:{tag}", "mirror.example/sets/shop:2"),
        ("small/{name}.{instance_id}", "small/shop.django__django-1"),
        ("oci:{name}", "oci:FOLDER/shop"),
    ],
)
def test_a_template_renames_images(source, tmp_path, template, image):
    path = write_rows(
        tmp_path / "t.jsonl", older_row(image="hub.example:5000/sets/shop:2"), environment_row()
    )
    renamed, built = probe_resume.load(path, image_template=template)
    assert renamed.environment.image == image.replace("FOLDER", str(tmp_path))
    assert built == probe_resume.load(path)[1]


def test_a_template_never_gives_two_images_one_name(tmp_path):
    path = write_rows(tmp_path / "t.jsonl", older_row(instance_id="a"), older_row(instance_id="b"))
    with pytest.raises(InputError, match="gives mine:latest for both"):
        ids(path, image_template="mine:{tag}")
