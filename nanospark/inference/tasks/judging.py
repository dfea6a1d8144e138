"""Decide where a generated reply ends, which answer it gives, and whether that is right.

The named benchmarks follow lm-eval's gsm8k and mmlu_generative, bugs included, so that scores can be compared.
A user's own task gets rules that suit any question.
"""

import re
import string
from decimal import Decimal

from nanospark.inference.tasks.questions import Question, Task

LM_EVAL_STOPS = {"number": r"Question:|</s>|<\|im_end\|>", "letter": r"\n|</s>"}
QUANTITY = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:[.,:/-]\d+)*|(?<![\w.])\.\d+)")  # 1,200.5, and also 3/4 and 10:30
PLAIN_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?")


def end_of_reply(text: str, task: Task, question: Question, is_chat: bool) -> int | None:
    """Where to cut the text so far, if the reply is complete. A chat model ends its turn by itself."""
    if task.follows_lm_eval:
        stop = re.search(LM_EVAL_STOPS[task.layout], text)
        return stop.start() if stop else None
    if is_chat:
        return None
    # A base model goes on with another example, after the same blank line that we put between them.
    stops = r"\n" if task.layout == "letter" else "Question:" if "\n\n" in question.choices[0] else r"\n\n|Question:"
    return next((stop.start() for stop in re.finditer(stops, text) if answer_in(text[: stop.start()], question)), None)


def after_thinking(reply: str) -> str:
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def answer_in(reply: str, question: Question) -> str | None:
    reply = after_thinking(reply)
    if len(question.choices) > 1:
        return final_letter(reply, question.choices)
    if final_quantity(question.choices[0]) is None:
        return reply.strip() or None
    return next(reversed(QUANTITY.findall(reply)), None)


def final_letter(answer: str, letters: list[str]) -> str | None:
    """The last letter that stands alone, unless the answer quotes a line of the listing.

    >>> [final_letter(answer, ["A", "B"]) for answer in ("A cat, so B.", "So B. A cat", " b", "是B。", "Both")]
    ['B', 'B', 'B', 'B', None]
    """
    letter = f"[{''.join(letters)}]"
    quoted = re.match(rf"\W*({letter})([.:)] |\W*$)", answer, re.IGNORECASE)
    if quoted:
        return quoted[1].upper()
    alone = re.findall(rf"\b({letter})\b( [a-z])?", answer, re.ASCII)  # with the word after it, as in "A cat"
    return next(
        (found for found, word in reversed(alone) if not (found == "A" and word)), alone[-1][0] if alone else None
    )


def final_quantity(gold: str) -> str | None:
    """The result of a gold answer, which may show its working. None for one that is compared whole, as text.

    >>> [final_quantity(gold) for gold in ("29 dollars", "3/4", "2 and 3 make 5.", "2 hours 30 minutes", "Paris")]
    ['29', '3/4', '5', None, None]
    """
    found = QUANTITY.findall(gold)
    is_worked = re.search(r"\n|=|\. |\d\W*$", gold)
    return found[-1] if len(found) == 1 or (found and is_worked) else None


def value_of(quantity: str) -> Decimal | str:
    quantity = quantity.replace("$", "")
    return Decimal(quantity.replace(",", "")) if PLAIN_NUMBER.fullmatch(quantity) else quantity


def is_right(answer: str | None, question: Question) -> bool:
    gold = question.choices[question.gold]
    if answer is None or len(question.choices) > 1:
        return answer == gold
    quantity = final_quantity(gold)
    if quantity is not None:
        return value_of(answer) == value_of(quantity)
    words = r"\s+".join(map(re.escape, gold.strip(" .!").split()))
    return bool(re.search(rf"(?<![a-z0-9]){words}(?![a-z0-9])", answer, re.IGNORECASE))


def last_number(text: str) -> str | None:
    """As lm-eval's flexible-extract finds it in an answer to GSM8K.

    >>> last_number("3 hats cost $1,200."), last_number("None")
    ('1200', None)
    """
    found = re.findall(r"-?[$0-9.,]{2,}|-?[0-9]+", text)
    return re.sub("[,$]", "", found[-1]).removesuffix(".") if found else None


def judge(task: Task, question: Question, reply: str, is_cut_off: bool) -> tuple[str | None, dict[str, bool]]:
    """The answer that the reply gives, and the verdicts.

    acc_strict also demands lm-eval's format: a number after ####, or the letter and nothing else.
    """
    gold = question.choices[question.gold]
    if not task.follows_lm_eval:
        reply = "" if is_cut_off else after_thinking(reply)  # a number in an unfinished reply is not its answer
    if task.layout == "letter":
        answer = final_letter(reply, question.choices)
        is_bare = reply.strip().translate(str.maketrans("", "", string.punctuation)).upper() == gold
        return answer, {"acc": answer == gold, "acc_strict": is_bare}
    if task.follows_lm_eval:
        marked = re.search(r"#### (-?[0-9.,]+)", reply)
        answer, strict = last_number(reply), last_number(marked[1] if marked else "")
        return answer, {"acc": answer == last_number(gold), "acc_strict": strict == last_number(gold)}
    answer, strict = answer_in(reply, question), answer_in(reply.partition("#### ")[2].partition("\n")[0], question)
    return answer, {"acc": is_right(answer, question), "acc_strict": is_right(strict, question)}
