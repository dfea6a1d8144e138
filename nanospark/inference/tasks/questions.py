"""A task is a list of questions. This file makes them from rows of these layouts:

    minimal pairs     {"sentence_good": "...", "sentence_bad": "..."}
    multiple choice   {"query": "...", "choices": ["...", "..."], "gold": 0}
    last word         {"text": "..."}
    context choice    {"context_options": ["...", "..."], "continuation": "...", "gold": 0}
    continuation      {"context": "...", "continuation": "..."}
    letter            {"question": "...", "choices": ["...", "..."], "answer": 0}
    number            {"question": "...", "answer": "... 72"}

Prompts are lm-eval's, down to the space before each continuation, so that scores can be compared.
"""

import random
import re
import string
from collections.abc import Iterable
from typing import Any, NamedTuple

from nanospark.common.errors import UserError
from nanospark.text_readers.records import without_halves

LAYOUTS = {
    "minimal pairs": ("sentence_good", "sentence_bad"),
    "multiple choice": ("query", "choices", "gold"),
    "last word": ("text",),
    "context choice": ("context_options", "continuation", "gold"),
    "continuation": ("context", "continuation"),
    "letter": ("question", "choices", "answer"),
    "number": ("question", "answer"),
}
EXACT = ("last word", "continuation")  # greedy decoding must give the only choice
GENERATED = ("letter", "number")  # the model writes an answer
MAX_TEXT_ANSWER = 100  # characters; no model repeats a longer answer word for word
Row = dict[str, Any]


class Question(NamedTuple):
    where: str
    contexts: list[str]  # one for each choice
    choices: list[str]
    gold: int
    system: str = ""  # an instruction, for a generated answer


class Task(NamedTuple):
    name: str
    layout: str
    questions: list[Question]
    n_shots: int = 0
    delimiter: str = " "  # between a context and its choice
    core_chance: float | None = None  # only CORE's tasks have one, and they are scored by its rules
    follows_lm_eval: bool = False  # a named benchmark's generated answers are cut and judged as lm-eval does it

    def examples(self, index: int) -> list[tuple[str, str]]:
        """The solved questions that come before this one: others of the task, drawn as CORE draws them."""
        others = random.Random(1234 + index).sample(range(len(self.questions) - 1), self.n_shots)
        solved = (self.questions[other + (other >= index)] for other in others)
        return [(each.contexts[each.gold], each.choices[each.gold]) for each in solved]

    def prompts(self, index: int) -> list[str]:
        """Each context of this question, after its examples."""
        before = "".join(f"{context}{self.delimiter}{choice}\n\n" for context, choice in self.examples(index))
        return [self.questions[index].system + before + context for context in self.questions[index].contexts]


def make_task(name: str, rows: Iterable[tuple[str, Any]]) -> Task:
    layout, questions = "", []
    for where, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{where} is a JSON {type(row).__name__}, not an object.")
        if {"instruction", "output"} <= row.keys():  # Alpaca's layout, with the question that chat tuning makes of it
            question = f"{row['instruction']}\n\n{row['input']}" if row.get("input") else row["instruction"]
            row = {"question": question, "answer": row["output"]} | row
        layout = layout or layout_of(row, where)
        missing = [key for key in LAYOUTS[layout] if key not in row]
        if missing:
            raise UserError(f"{where} lacks {missing[0]!r}, which a {layout} task needs.")
        questions.append(make_question(layout, row, where))
    if not questions:
        raise UserError(f"the task {name} has no items.")
    return Task(name, layout, questions)


def layout_of(row: Row, where: str) -> str:
    """The first layout of which the row has the largest share of keys. Other keys are ignored, except for choices."""
    fitting = [name for name, keys in LAYOUTS.items() if "choices" in keys or "choices" not in row]
    layout = max(fitting, key=lambda name: len(row.keys() & LAYOUTS[name]) / len(LAYOUTS[name]))
    if row.keys().isdisjoint(LAYOUTS[layout]):
        expected = "; or ".join(", ".join(keys) for keys in LAYOUTS.values())
        raise UserError(f"{where} has the keys {', '.join(list(row)[:10])}. A task has {expected}.")
    return layout


def make_question(layout: str, row: Row, where: str) -> Question:
    def text(value: Any, what: str, may_be_empty: bool = False) -> str:
        if not isinstance(value, str) or not (value or may_be_empty):
            raise UserError(f"{where}: {what} must be some text, not {value!r:.40}.")
        return without_halves(value)[0]

    def options(key: str, gold_key: str, names: Iterable[str] = ()) -> tuple[list[str], int]:
        """The texts to choose from, and the index of the right one, which the row may also give by its name."""
        values = row[key]
        if not isinstance(values, list) or len(values) < 2:
            raise UserError(f"{where}: {key} must be a list of two or more texts.")
        indexes = {str(n): n for n in range(len(values))} | dict(zip(names, range(len(values)), strict=False))
        gold = indexes.get(str(row[gold_key]).removesuffix(".0"))
        if gold is None:  # 1.0 and "1" are fine too
            raise UserError(
                f"{where}: {gold_key} must be an index from 0 to {len(values) - 1}, not {row[gold_key]!r:.40}."
            )
        return [text(value, "a choice", may_be_empty=layout == "letter") for value in values], gold

    if layout == "minimal pairs":
        return Question(where, ["", ""], [text(row[key], key) for key in LAYOUTS[layout]], 0)
    if layout == "multiple choice":
        choices, gold = options("choices", "gold")
        return Question(where, [text(row["query"], "query", may_be_empty=True)] * len(choices), choices, gold)
    if layout == "last word":
        context, _, word = text(row["text"], "text").rstrip().rpartition(" ")
        if not context.strip():
            raise UserError(f"{where}: text needs a context, a space and then its last word.")
        return Question(where, [context], [word], 0)
    if layout == "context choice":
        contexts, gold = options("context_options", "gold")
        return Question(where, contexts, [text(row["continuation"], "continuation")] * len(contexts), gold)
    if layout == "continuation":
        return Question(
            where, [text(row["context"], "context").strip()], [text(row["continuation"], "continuation")], 0
        )
    question, system = text(row["question"], "question"), text(row.get("system") or "", "system", may_be_empty=True)
    if layout == "number":
        answer = str(row["answer"])
        if len(answer) > MAX_TEXT_ANSWER and not re.search("[0-9]", answer):
            raise UserError(f"{where}: the answer must be short or end in a number, and it ends in {answer[-40:]!r}.")
        return Question(where, [question], [text(answer, "answer")], 0, system)
    choices, gold = options("choices", "answer", string.ascii_uppercase)
    letters = list(string.ascii_uppercase[: len(choices)])
    if len(letters) < len(choices):
        raise UserError(f"{where} has {len(choices)} choices, and there are only 26 letters.")
    listing = "".join(f"{letter}. {choice}\n" for letter, choice in zip(letters, choices, strict=True))
    return Question(where, [f"{question.strip()}\n{listing}Answer:"] * len(choices), letters, gold, system)
