"""Writes every table and figure that quotes `results/`: in the README, the docs and the paper."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from results.figures import figures  # noqa: E402
from results.quotes import quotes  # noqa: E402
from results.tables import tables  # noqa: E402
from tidxflow.reporting.plots import render_figure  # noqa: E402
from tidxflow.studies.markup import latex_text, to_latex, to_markdown  # noqa: E402

PAGES = (ROOT / "README.md", ROOT / "docs" / "results.md", ROOT / "docs" / "looped.md")
FINDINGS = ROOT / "results" / "findings.md"  # The README's, with a name in braces for each figure.
GENERATED = ROOT / "paper" / "generated"
_BLOCK = re.compile(r"(<!-- results/publish\.py: (\w+) -->\n).*?(<!-- end -->)", re.S)


def blocks() -> dict[str, str]:
    """Returns the Markdown of every table, and of the README's findings, by name."""
    findings = FINDINGS.read_text().format_map(quotes())
    return {name: to_markdown(table) for name, table in tables().items()} | {"findings": findings}


def filled(page: Path, by_name: dict[str, str]) -> str:
    """Returns the page's text with each marked block written afresh."""

    def fill(block: re.Match[str]) -> str:
        start, name, end = block.groups()
        return f"{start}\n{by_name[name]}\n{end}"

    return _BLOCK.sub(fill, page.read_text())


def main() -> None:
    """Updates the pages, and writes the paper's tables, figures and quoted numbers."""
    by_name = blocks()
    for page in PAGES:
        page.write_text(filled(page, by_name))
    GENERATED.mkdir(exist_ok=True)
    for name, table in tables().items():
        (GENERATED / f"{name}.tex").write_text(to_latex(table))
    macros = [rf"\defresult{{{name}}}{{{latex_text(text)}}}" for name, text in quotes().items()]
    (GENERATED / "quotes.tex").write_text("\n".join(macros) + "\n")
    for name, figure in figures().items():
        images = render_figure(figure)
        for extension, image in images.items():
            (GENERATED / f"{name}.{extension}").write_bytes(image)
        (ROOT / "docs" / f"{name}.png").write_bytes(images["png"])


if __name__ == "__main__":
    main()
