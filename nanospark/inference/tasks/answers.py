"""Let a model write its replies to a task, greedily and in batches. Prompts are those of lm-eval."""

from collections import deque
from typing import Any, NamedTuple

from tqdm import tqdm

from model import Llama
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.inference.decoding import generate, text_stream
from nanospark.inference.tasks.judging import end_of_reply
from nanospark.inference.tasks.questions import Task

MAX_NEW_TOKENS = 256
MAX_ROWS, CACHE_BYTES = 256, 2**32  # of a batch, and of its KV cache


class Reply(NamedTuple):
    prompt: list[int]
    text: str
    is_cut_off: bool  # by MAX_NEW_TOKENS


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


def write_answers(model: Llama, tokenizer: Tokenizer, task: Task, cuda_graphs: bool | None = None) -> list[Reply]:
    prompts, config = prompts_of(task, tokenizer), model.config
    if tokenizer.chat_template:
        from nanospark.token_files.chat_template import for_chat

        tokenizer = for_chat(tokenizer)  # so that it stops at the end of a turn
    token_bytes = 2 * config.n_layers * config.n_kv_heads * config.head_dim * model.norm.weight.element_size()
    pending, answers = sorted(range(len(prompts)), key=lambda index: -len(prompts[index])), dict[int, Reply]()
    with tqdm(total=len(prompts), desc=task.name, unit=" answers", leave=False, delay=2) as bar:
        while pending:  # prompts of a similar length go together, so that little is padding
            longest = min(len(prompts[pending[0]]), config.seq_len)
            batch = pending[: max(1, min(MAX_ROWS, CACHE_BYTES // ((longest + MAX_NEW_TOKENS) * token_bytes)))]
            if longest + MAX_NEW_TOKENS > config.seq_len:  # each row that fills the context restarts the whole batch
                batch = [index for index in batch if len(prompts[index]) >= longest]  # so let all fill it at once
            pending = pending[len(batch) :]
            answers |= write_batch(model, tokenizer, task, {index: prompts[index] for index in batch}, cuda_graphs)
            bar.update(len(batch))
    return [answers[index] for index in range(len(prompts))]


def write_batch(
    model: Llama, tokenizer: Tokenizer, task: Task, by_index: dict[int, list[int]], cuda_graphs: bool | None
) -> dict[int, Reply]:
    """`by_index` has the prompts, by the numbers of their questions."""
    prompts, questions = list(by_index.values()), [task.questions[index] for index in by_index]
    streams, texts = [text_stream(tokenizer, ids) for ids in prompts], [""] * len(prompts)
    n_tokens = [0] * len(prompts)  # of each reply that has not stopped

    def add_and_check(row: int, token: int) -> bool:
        text = texts[row] + streams[row](token)
        end = end_of_reply(text, task, questions[row], is_chat=bool(tokenizer.chat_template))
        texts[row] = text[:end]
        n_tokens[row] += end is None
        return end is not None

    options: dict[str, Any] = {"should_stop": add_and_check, "temperature": 0, "cuda_graphs": cuda_graphs}
    deque(generate(model, tokenizer, prompts, MAX_NEW_TOKENS, **options), maxlen=0)
    replies = (Reply(prompts[row], texts[row], n_tokens[row] == MAX_NEW_TOKENS) for row in range(len(prompts)))
    return dict(zip(by_index, replies, strict=True))
