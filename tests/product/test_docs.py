"""The reference says what the code does, and the manual's links lead somewhere."""

import json
import re
from dataclasses import fields
from pathlib import Path

import pytest
from typer.main import get_command

import probe_resume
from probe_resume.pipeline.agents.command_line.spec import AgentSpec
from probe_resume.pipeline.batch.options import RunOptions
from probe_resume.pipeline.cli.app import app
from probe_resume.pipeline.report.rates import Rates
from probe_resume.pipeline.report.summary import Summary

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
COMMANDS = get_command(app).commands


def section(page, heading):
    return (ROOT / "docs" / page).read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]


def rows(text):
    """The cells of its tables, without their headers."""
    lines = re.sub(r"(?m)^\|.*\n\|---.*", "", text).splitlines()
    return [line.strip("|").split("|") for line in lines if line.startswith("|")]


def names(cell):
    """The first word of each piece of code."""
    return {re.match(r"[\w.-]+", code)[0] for code in re.findall(r"`([^`]+)`", cell)}


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_gives_each_command_its_options():
    listed = {
        name: names(own)
        for usage, _, own in rows(section("reference.md", "Commands"))
        for name in names(usage)
    }
    groups = {"all": list(listed), "batches": ["validate", "run", "grade", "review"]}
    for _, options, takers in rows(section("reference.md", "Shared options")):
        for taker in takers.strip().split(", "):
            for name in groups.get(taker, [taker]):
                listed[name] |= names(options)
    listed["demo"] |= listed["run"]
    assert listed == {
        name: {flag for each in command.params for flag in each.opts + each.secondary_opts if flag[0] == "-"}
        for name, command in COMMANDS.items()
    }


def test_the_reference_lists_the_settings_that_have_no_flag():
    listed = section("reference.md", "Settings in a file").split("# These have no flag.")[1]
    wanted = {name for name, option in RunOptions.declared().items() if not option.flag}
    assert set(re.findall(r"(?m)^(\w+) =", listed)) == wanted


def test_the_reference_lists_the_fields_of_a_result():
    text = section("reference.md", "Results")
    example = json.loads(text.split("```json")[1].split("```")[0])
    probe_resume.Result.model_validate(example)
    others = {name for first, *_ in rows(text) for name in names(first)}
    assert example.keys() | others == probe_resume.Result.model_fields.keys()


def test_the_reference_lists_the_fields_of_a_report():
    tables = section("reference.md", "The report as JSON").split("\n\n")
    listed = [{name for first, _ in rows(x) for name in names(first)} for x in tables if rows(x)]
    assert listed == [{field.name for field in fields(each)} for each in (Summary, Rates)]


def test_the_manual_lists_the_keys_of_an_agents_file():
    listed = rows(section("command-line-agents.md", "Describing an agent"))
    keys = {name for first, _ in listed if "$" not in first for name in names(first)}
    assert keys == AgentSpec.model_fields.keys()


def test_the_defaults_in_the_manual_are_the_real_ones():
    limits = [(option, default) for option, _, default in rows(section("method.md", "Limits"))]
    caps = [
        (option, default) for option, default, _ in rows(section("backends.md", "What every backend gives"))
    ]
    for options, default in limits + caps:
        for flag in names(options) - {"--time-limit"}:  # which a task may set
            real = RunOptions.model_fields[flag.removeprefix("--").replace("-", "_")].default
            assert default.strip() == ("None" if real is None else f"{real:,g}"), flag


def test_the_files_in_the_reference_are_those_of_a_run_folder():
    code = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "pipeline/runs").glob("*.py"))
    listed = {name for first, _ in rows(section("reference.md", "The run folder")) for name in names(first)}
    assert [name for name in listed if f'"{name.split("-N.")[0].rstrip(".")}' not in code] == []


def test_the_reference_lists_the_public_names():
    listed = [name for first, _ in rows(section("python.md", "Names")) for name in names(first)]
    assert sorted(listed) == sorted(probe_resume.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    manual = prose(ROOT / "README.md").split("## Manual")[1]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in manual] == []
