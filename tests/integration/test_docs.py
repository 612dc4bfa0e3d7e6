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
    blocks = publish["blocks"]()
    for page, name in zip(publish["PAGES"], ("findings", "headline", "kv_sharing"), strict=True):
        assert f"results/publish.py: {name}" in page.read_text()
        assert page.read_text() == publish["filled"](page, blocks), "run results/publish.py"


def figures_in(text):
    """Numbers with a decimal point, a thousands comma or a percent sign."""
    return set(re.findall(r"\d+(?:[.,]\d+)+%?|\d+%", text.replace(r"\%", "%")))


def test_the_papers_prose_types_no_result():
    settings = {"0.1", "0.8", "0.9", "3%", "60%", "0.005", "0.04", "0.02", "0.006", "0.01", "0.5"}
    sizes = {"1,000", "2,000", "3,000", "1,024", "64,000", "262,144"}
    statistics = {"0.05", "95%", "2%"}
    cited = {"0.46", "0.55%"}
    body = (ROOT / "paper" / "paper.tex").read_text().partition(r"\begin{document}")[2]
    assert figures_in(body) <= settings | sizes | statistics | cited, r"use \result{NAME}"


def test_the_readmes_other_figures_are_the_manuals():
    readme = (ROOT / "README.md").read_text()
    typed = re.sub(r"<!-- results/publish.py.*?<!-- end -->|```.*?```", "", readme, flags=re.S)
    pages = [(ROOT / "docs" / name).read_text() for name in ("performance.md", "reasoners.md")]
    versions = {"3.11", "2.0"}  # Of Python and of the licence.
    assert figures_in(typed) - versions <= figures_in("".join(pages))
    assert not figures_in((ROOT / "results" / "findings.md").read_text())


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
