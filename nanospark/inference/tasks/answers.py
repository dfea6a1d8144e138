"""Let a model write its answers to a task, greedily and in batches, and compare their final number or letter.

Prompts and stop strings are those of lm-eval's gsm8k and mmlu_generative.
"""

import re
import string
from collections import deque
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from model import Llama
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.inference.decoding import generate, text_stream
from nanospark.inference.tasks.questions import Question, Task, last_number

MAX_NEW_TOKENS = 256
STOPS = {"number": ("Question:", "</s>", "<|im_end|>"), "letter": ("\n", "</s>")}
MAX_ROWS, CACHE_BYTES = 256, 2**32  # of a batch, and of its KV cache


def prompts_of(task: Task, tokenizer: Tokenizer) -> list[list[int]]:
    """With a chat template, the examples are earlier turns. Without one they are plain text."""
    if not tokenizer.chat_template:
        return [tokenizer.encode_prompt(task.prompts(index)[0]) for index in range(len(task.questions))]
    from nanospark.token_files.chat_template import Template

    template, prompts = Template(tokenizer), []
    for index, question in enumerate(task.questions):
        turns = [("system", question.system)] if question.system else []
        turns += [turn for asked, answer in task.examples(index) for turn in (("user", asked), ("assistant", answer))]
        turns.append(("user", question.contexts[0]))
        prompts.append(template.prompt([{"role": role, "content": content} for role, content in turns]))
    return prompts


def write_answers(model: Llama, tokenizer: Tokenizer, task: Task, cuda_graphs: bool | None = None) -> list[str]:
    prompts, config = prompts_of(task, tokenizer), model.config
    if tokenizer.chat_template:
        from nanospark.token_files.chat_template import for_chat

        tokenizer = for_chat(tokenizer)  # so that it stops at the end of a turn
    token_bytes = 2 * config.n_layers * config.n_kv_heads * config.head_dim * model.norm.weight.element_size()
    pending, answers = sorted(range(len(prompts)), key=lambda index: -len(prompts[index])), dict[int, str]()
    with tqdm(total=len(prompts), desc=task.name, unit=" answers", leave=False, delay=2) as bar:
        while pending:  # prompts of a similar length go together, so that little is padding
            longest = min(len(prompts[pending[0]]), config.seq_len)
            batch = pending[: max(1, min(MAX_ROWS, CACHE_BYTES // ((longest + MAX_NEW_TOKENS) * token_bytes)))]
            if longest + MAX_NEW_TOKENS > config.seq_len:  # each row that fills the context restarts the whole batch
                batch = [index for index in batch if len(prompts[index]) >= longest]  # so let all fill it at once
            pending = pending[len(batch) :]
            texts = write_batch(model, tokenizer, [prompts[index] for index in batch], STOPS[task.layout], cuda_graphs)
            answers |= dict(zip(batch, texts, strict=True))
            bar.update(len(batch))
    return [answers[index] for index in range(len(prompts))]


def write_batch(
    model: Llama, tokenizer: Tokenizer, prompts: list[list[int]], stops: Sequence[str], cuda_graphs: bool | None
) -> list[str]:
    streams, texts = [text_stream(tokenizer, ids) for ids in prompts], [""] * len(prompts)
    stop = re.compile("|".join(map(re.escape, stops)))

    def add_and_check(row: int, token: int) -> bool:
        texts[row], *rest = stop.split(texts[row] + streams[row](token))
        return bool(rest)

    options: dict[str, Any] = {"should_stop": add_and_check, "temperature": 0, "cuda_graphs": cuda_graphs}
    deque(generate(model, tokenizer, prompts, MAX_NEW_TOKENS, **options), maxlen=0)
    return texts


def final_letter(answer: str, letters: list[str]) -> str | None:
    """The last letter that stands alone, unless the answer quotes a line of the listing.

    >>> [final_letter(answer, ["A", "B"]) for answer in ("A cat, so B.", "B. A cat", " b", "Both")]
    ['B', 'B', 'B', None]
    """
    quoted = re.match(rf"\W*([{''.join(letters)}])([.:)] |\W*$)", answer, re.IGNORECASE)
    if quoted:
        return quoted[1].upper()
    return next((word for word in reversed(re.findall(r"\w+", answer)) if word in letters), None)


def judge(question: Question, answer: str) -> dict[str, bool]:
    """acc_strict also demands lm-eval's format: a number after ####, or the letter and nothing else."""
    right = question.choices[question.gold]
    if len(question.choices) > 1:
        is_bare = answer.strip().translate(str.maketrans("", "", string.punctuation)).upper() == right
        return {"acc": final_letter(answer, question.choices) == right, "acc_strict": is_bare}
    marked = re.search(r"#### (-?[0-9.,]+)", answer)
    found = {"acc": answer, "acc_strict": marked[1] if marked else ""}
    return {metric: last_number(text) == last_number(right) for metric, text in found.items()}
