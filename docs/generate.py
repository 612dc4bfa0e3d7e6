"""Rewrites the reference in configuration.md from the code. A test checks that it is current."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tidxflow import process

process.skip_absent_accelerators()
process.hide_unused_cuda_plugin()

from tidxflow.cli.flags import COMMANDS
from tidxflow.config import make_config, resolve
from tidxflow.config.catalog import CORPORA, MODEL_PRESETS, PRESETS
from tidxflow.config.schema import FIELDS
from tidxflow.interop.formats import FORMATS
from tidxflow.models import INJECTIONS, MIXERS, RULES, SOURCES
from tidxflow.optimizers import OPTIMIZERS
from tidxflow.options import about
from tidxflow.tasks import TASKS

PAGE = Path(__file__).with_name("configuration.md")
PARTS = {"`model.sharing`": SOURCES, "Mixer": MIXERS, "`model.step`": RULES}
PARTS |= {"`model.inject`": INJECTIONS}
PARTS |= {"Task": TASKS, "`optimizer.name`": OPTIMIZERS, "`export --format`": FORMATS}
MARKER = "<!-- The rest is written by docs/generate.py. -->\n"


def reference() -> Iterator[str]:
    yield "\n## Presets\n\n| Preset | Sets |\n|---|---|"
    names = {f"`{name}`": own for name, own in PRESETS.items() if own and name not in CORPORA}
    for _, group in itertools.groupby(MODEL_PRESETS, MODEL_PRESETS.get):
        pairs = list(group)
        names[", ".join(f"`{model}:{preset}`" for model, preset in pairs)] = MODEL_PRESETS[pairs[0]]
    for name, settings in names.items():
        yield f"| {name} | {', '.join(f'`{k}={v}`' for k, v in settings.items())} |"
    yield f"| {', '.join(f'`{name}`' for name in CORPORA)} | `data.name` |"

    yield "\n## Keys\n\nA key marked * may change when a run resumes.\n"
    yield "| Key | In `tis` | Meaning |\n|---|---|---|"
    for key, value in resolve(make_config("tis")).flat().items():
        declared = about(FIELDS[key])
        choices = [*declared.choices, *filter(None, [declared.plugin])]
        options = f" One of {', '.join(f'`{c}`' for c in choices)}." if choices else ""
        options += f" At most {declared.limit:,}." if declared.limit else ""
        shown = "" if value == "" else f"`{value}`"
        yield f"| `{key}`{' *' * declared.may_change} | {shown} | {declared.doc}{options} |"

    yield "\n## Parts\n\nA key that belongs to a part is refused unless that part is chosen."
    for title, registry in PARTS.items():
        yield f"\n| {title} | What it is | Its keys |\n|---|---|---|"
        for name, part in registry.parts.items():
            keys = [key for key in part.Options.__dataclass_fields__ if key in registry.declared]
            doc = (part.__doc__ or "").splitlines()[0]
            yield f"| `{name}` | {doc} | {', '.join(f'`{key}`' for key in keys)} |"

    yield "\n## Commands"
    for command, (description, flags) in COMMANDS.items():
        yield f"\n### {command}\n\n{description}\n\n| Flag | Meaning |\n|---|---|"
        for name, flag in flags.items():
            choices = f"; {' or '.join(flag['choices'])}" if "choices" in flag else ""
            yield f"| `--{name}` | {flag['help']}{choices} |"


def page() -> str:
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n".join(reference()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
