"""The report.md of `make chat`."""

import json
import shlex
import textwrap
from pathlib import Path
from typing import Any

from nanospark.common.cli import describe_version
from nanospark.common.storage import draft_of, publish_file, record_in

QUESTIONS = ("Hello!", "Why is the sky blue?", "Write two sentences about a long journey.")
MEANING = (
    "The loss is how surprised the model is by text that it was not trained on. If it fell, the model now predicts "
    "such text better, and writes more like it. It does not say whether the answers are true."
)


def code_block(text: str) -> str:
    return textwrap.indent(text.strip() or "(nothing)", "    ")


def table(*rows: Any) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def loss_in(stdout: str | None) -> str:
    """From the output of score.py."""
    return f"{json.loads(stdout.splitlines()[-1])['loss']:.3f}" if stdout else "(it could not chat)"


def write_report(
    file: Path,
    variables: dict[str, str],
    seconds: dict[str, float],
    before: dict[str, Any],
    after: dict[str, Any],
    data: dict[str, Path],
    runs: dict[str, Path],
) -> None:
    """`before` and `after` have a model's replies and scores. `data` and `runs` have the folders of each input."""
    parts = ["# A chat model", "## Questions", f"Before is `{before['model']}`, and after is `{after['model']}`."]
    for question in QUESTIONS:
        old, new = (code_block(each["replies"][question]) for each in (before, after))
        parts += [f"**{question}**", "Before:", old, "After:", new]

    losses = [(name, *(loss_in(each["scores"].get(name)) for each in (before, after))) for name in data]
    parts += ["## Held-out loss", table(("Input", "Before", "After"), *losses), MEANING]
    if "TASKS" in variables:
        parts += ["## Tasks", f"These read at most {variables['LIMIT']} items of a task or of an MMLU subject."]
        for when, each in (("Before:", before), ("After:", after)):
            parts += [when, code_block("\n".join(next(iter(each["scores"].values())).splitlines()[:-2]))]

    sizes, record = [], {}
    for name, folder in data.items():
        meta, record = record_in(folder / "meta.json"), record_in(runs[name] / "final/run.json")
        counts = (meta["train"]["bytes"], meta["train"]["tokens"], record["progress"]["tokens"], meta["val"]["tokens"])
        sizes.append((name, *(f"{count:,}" for count in counts)))
    how = "a LoRA adapter was trained and merged in" if record["config"]["lora_rank"] else "all of them were trained"
    size = f"The model has {record['parameters']:,} parameters, and {how}." if "parameters" in record else ""
    parts += ["## Sizes", size, table(("Input", "Bytes", "Tokens", "Tokens read", "Held-out tokens"), *sizes)]

    parts += ["## Curves", *(f"{name}:\n\n![]({run.name}.png)" for name, run in runs.items())]
    minutes = [(name, f"{spent / 60:.1f}") for name, spent in [*seconds.items(), ("**total**", sum(seconds.values()))]]
    command = " ".join(["make chat", *(f"{name}={shlex.quote(value)}" for name, value in variables.items())])
    parts += ["## How it was made", code_block(f"{command}\n# {describe_version()}"), record.get("hardware", "")]
    parts.append(table(("Stage", "Minutes"), *minutes))
    draft_of(file).write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")
    publish_file(file)
