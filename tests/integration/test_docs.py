"""What the docs copy from the code is current."""

import re
import runpy

import pytest
from helpers import ROOT
from sweeps import quick_sample

from tidxflow.config import build_model, get_config, resolve
from tidxflow.models import count_parameters
from tidxflow.studies.definition import load_study
from tidxflow.studies.tasks import list_tasks

SMALL_STUDIES = ("ablations", "baselines", "datasets", "lengths", "shapes", "transfer")


def test_the_configuration_reference_is_generated_from_the_code():
    generate = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    assert generate["PAGE"].read_text() == generate["page"](), "run `make docs`"


@pytest.mark.parametrize("name", ["my_parts.py", "my_rule.py", "my_task.py"])
def test_the_plugin_example_is_the_tested_one(name):
    example = (ROOT / "examples" / name).read_text()
    assert (
        example in (ROOT / "docs" / "extending.md").read_text() and len(example.splitlines()) < 30
    )


def test_parameter_counts():
    found = re.findall(
        r"^\| `(\w+)` \|[^|]+\| ([\d,]+) \|", (ROOT / "docs" / "models.md").read_text(), re.M
    )
    assert len(found) == 5
    for name, count in found:
        assert count == f"{count_parameters(build_model(resolve(get_config(name)).model, 256)):,}"


def test_the_results_tables_are_generated_from_the_runs():
    publish = runpy.run_path(str(ROOT / "results" / "publish.py"))
    tables = publish["tables"]()
    for page in publish["PAGES"]:
        assert "results/publish.py: headline" in page.read_text()
        assert page.read_text() == publish["filled"](page, tables), "run results/publish.py"


def test_each_answer_quotes_a_figure_and_its_interval_from_a_table():
    lines = (ROOT / "docs" / "results.md").read_text().splitlines()
    tables = "\n".join(line for line in lines if line.startswith("|"))
    prose = " ".join(line.strip() for line in lines if not line.startswith("|"))
    quoted = re.findall(r"([+-]?[\d.]+) \((-?[\d.]+ to -?[\d.]+)\)", prose)
    assert len(quoted) >= 6
    for value, bounds in quoted:
        assert re.search(rf"[ +]{re.escape(value)} (\| |\(){re.escape(bounds)}[ )]", tables), value


@pytest.mark.parametrize(
    "table",
    quick_sample(
        sorted(ROOT.glob("results/*/runs.jsonl")), lambda table: table.parent.name == "headline"
    ),
    ids=lambda p: p.parent.name,
)
def test_the_results_are_those_of_todays_study_files(table):
    """A study refuses rows that had other settings, so a new recipe needs new results."""
    folder = table.parent
    if folder.name in SMALL_STUDIES:  # No page quotes them, and they keep their first recipe.
        study = load_study(f"{folder.name}:cpu", {}, folder)
    else:  # As in an empty workdir, so that the command reproduces them.
        study = load_study(folder.name, {})
    rows = [row for path in folder.glob("*.jsonl") for row in path.read_text().splitlines()]
    assert sum(task.is_done() for task in list_tasks(study, folder)) == len(rows)
