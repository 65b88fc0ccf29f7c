"""Someone's own templates, and what the prompts say about a repository's tests."""

import pytest

from probe_resume import Entry, InputError, ModelSettings
from probe_resume.pipeline.agents.prompts import bundled_templates
from probe_resume.pipeline.agents.prompts.custom import check_templates, choose_templates, write_templates
from probe_resume.pipeline.agents.prompts.ways_to_test import ways_to_test
from probe_resume.pipeline.agents.settings import AgentSettings
from support.arms import ACCEPT, SUBMIT, text_of

TOOLS = bundled_templates()["tools.jinja"]


def check(templates, **options):
    model = ModelSettings(name="m")
    check_templates(AgentSettings(actor_model=model, critic_model=model, templates=templates, **options))


@pytest.mark.parametrize("arm", [{}, {"critic": "traj", "critic_prompt": "ledger"}, {"terminal": True}])
def test_templates_that_include_others_pass_the_check(arm):
    check(
        {
            "nudge.jinja": "{% if cut_off %}{% set a = 1 %}{{ a }}{% endif %}{% include 'mine.jinja' %}",
            "mine.jinja": "Go.",
        },
        **arm,
    )


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("critic_system", "one\n{% if scored %}", "critic_system.jinja, line 2"),
        ("actor_task", "{% if false %}{{ statment }}{% endif %}.", "no variable 'statment'.*statement"),
        ("command_result", "\n{% if result.timed_out %}{{ result.text }}{% endif %}.", "line 2.*'text'"),
        ("nudge", "{{ ending | shout }}", "shout"),
        ("nudge", " \n", "no text"),
        ("nudge", "{% include '/etc/hostname' %}", "no template"),
        ("nudge", "{% include 'nudge.jinja' %}", "recursion"),
        ("nudge", "{{ ending.__class__.__mro__ }}", "unsafe"),
        ("nudge", "{{ settings.model_dump() }}", "model_dump"),
        ("critic_sytem", "Judge.", "did you mean critic_system.jinja"),
        ("tools", "[bash", "tools.jinja"),
        ("tools", TOOLS.replace("[submit", "[finish"), r"\[submit\] is missing"),
        ("tools", TOOLS.replace("properties.summary", "properties.text"), "summary"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_template_is_refused(name, text, cause):
    with pytest.raises(InputError, match=cause):
        check({f"{name}.jinja": text})


def test_templates_are_written_out_and_read_back_however_they_are_saved(tmp_path):
    write_templates(tmp_path)
    file = tmp_path / "nudge.jinja"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    for litter in ("._nudge.jinja", "nudge.jinja~", "notes.md"):
        (tmp_path / litter).write_bytes(b"\xff")
    assert choose_templates(tmp_path, tmp_path, None) == bundled_templates()
    file.write_text("Mine.")
    with pytest.raises(InputError, match=r"nudge\.jinja differs"):
        write_templates(tmp_path)
    file.rename(tmp_path / "nudge.jinja.txt")
    with pytest.raises(InputError, match="would not be read"):
        choose_templates(tmp_path, tmp_path, None)


@pytest.mark.parametrize(
    ("files", "commands"),
    [
        ({}, []),
        ({"bin/test": "#!/usr/bin/env python3\n"}, ["python bin/test"]),
        ({"package.json": '{"scripts": {"test": "jest"}}'}, ["npm test"]),
        ({"package.json": "[", "pyproject.toml": "[project]", "Makefile": "test := 1"}, []),
        ({"tox.ini": "[testenv]\ncommands =\n  pytest -v {posargs:tests}\n"}, ["pytest -v"]),
        ({"README.rst": "`pytest <https://a.example/b>`_\n\n  pytest is good"}, []),
        ({"README.md": "pytest is good.\n```\npython -m unittest\n```"}, ["python -m unittest"]),
    ],
)
def test_ways_to_test_are_those_that_the_repository_shows(initial, files, commands):
    entries = {f"/testbed/{name}": Entry(text.encode()) for name, text in files.items()}
    with initial.fork(entries) as sandbox, sandbox.snapshot() as state:
        assert [way.split("`")[1] for way in ways_to_test(state)] == commands


def test_both_agents_hear_how_the_tests_are_run(play, initial):
    with initial.fork({"/testbed/tests/runtests.py": Entry()}) as sandbox, sandbox.snapshot() as state:
        played = play([SUBMIT], [ACCEPT], start=state)
    assert all("python tests/runtests.py" in text_of(each) for each in (*played.actor, *played.critic))
