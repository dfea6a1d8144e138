"""Turn a conversation into token ids with the model's chat template, and mark the tokens of the answers.

Each answer is trained after exactly the prompt that it would get at inference: the template applied to the turns
before it, with the generation prompt. As long as each prompt continues the tokens so far, as in ChatML, the
conversation stays one sequence. Where a template rewrites earlier turns, a new sequence starts.

Only the template may produce special tokens. If a message contains one, such as <|im_end|>, it is replaced by a
placeholder while the template renders, and is then tokenized as ordinary text.
"""

import json
import re
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from config import Config
from nanospark.common.errors import UserError, say_once
from nanospark.common.foreign_tokenizers import named_templates
from nanospark.common.tokenizer_files import Tokenizer, common_prefix_length, save_tokenizer
from nanospark.text_readers.conversations import THOUGHTS, Conversation, Message, trained_indexes
from nanospark.text_readers.records import Document, without_halves
from nanospark.text_readers.sources import conversations_in
from nanospark.token_files import chat_sandbox
from nanospark.token_files.writer import Encoded

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
ESCAPE, PROBE = "\ufdd0", "\ufdd1"  # Unicode reserves these for internal use, so no template contains them
QUESTION, PROBE_ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": PROBE}
THINK_TAGS = ("<think>", "</think>")


def default_template(tokenizer: Tokenizer) -> str | None:
    templates = named_templates(tokenizer.chat_template)
    if templates and "default" not in templates:
        raise UserError(f"this model's chat templates are {', '.join(templates)}. Rename one of them to default.")
    return templates.get("default")


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """A copy of the tokenizer that stops at the end of a turn. If it has no chat template, it gets ChatML."""
    pipeline, template = tokenizers.Tokenizer.from_str(tokenizer.pipeline.to_str()), tokenizer.chat_template
    if not default_template(tokenizer):
        pipeline.add_special_tokens([tokenizers.AddedToken(token, normalized=False) for token in CHATML_TOKENS])
        bos = "" if tokenizer.bos_id is None else "{{ " + repr(pipeline.id_to_token(tokenizer.bos_id)) + " }}"
        template = bos + CHATML
    copy = Tokenizer(pipeline, tokenizer.roles, tokenizer.recipe, template, tokenizer.settings)
    settings = replace(copy.settings, stop_ids=Template(copy).stop_ids)
    return Tokenizer(pipeline, tokenizer.roles, tokenizer.recipe, template, settings)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def with_inline_thought(message: Message) -> Message:
    """Move the message's thought, if it has one, from its own field to the start of its content."""
    if "reasoning_content" not in message:
        return message
    content = f"<think>\n{message['reasoning_content'].strip()}\n</think>\n\n{message['content']}"
    return {key: value for key, value in message.items() if key not in THOUGHTS} | {"content": content}


def is_whole(answer: Message, rendered: str) -> bool:
    """Whether all of the answer's text was rendered, apart from whitespace."""
    rendered = "".join(rendered.split())
    return all("".join(answer.get(key, "").split()) in rendered for key in ("content", "reasoning_content"))


class Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not default_template(tokenizer):
            raise UserError("this model has no chat template. Tune it with configs/chat.py, which gives it one.")
        self.tokenizer, self.sources = tokenizer, named_templates(tokenizer.chat_template)
        self.reserved = [*sorted(tokenizer.special_tokens), ESCAPE, PROBE]
        self.reserved_pattern, self.special_pattern = any_of(self.reserved), any_of(tokenizer.special_tokens)
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            [sys.executable, "-P", chat_sandbox.__file__, str(chat_sandbox.MAX_SECONDS)],
            stdin=pipe,
            stdout=pipe,
            text=True,
        )
        weakref.finalize(self, self.process.__exit__, None, None, None)

    def render(self, messages: list[Message], variables: dict[str, Any] | None = None, prompt: bool = False) -> str:
        """With `prompt`, the text ends in the generation prompt, after which the assistant answers."""
        variables = self.tokenizer.roles | {"tools": None, "documents": None} | (variables or {})
        source = (variables["tools"] and self.sources.get("tool_use")) or self.sources["default"]
        request = [source, variables | {"messages": messages, "add_generation_prompt": prompt}]
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        timed_out = json.dumps({"error": f"it takes over {chat_sandbox.MAX_SECONDS} seconds"})
        reply = json.loads(self.process.stdout.readline() or timed_out)
        if "error" in reply:
            raise UserError(f"the model's chat template fails: {reply['error']}")
        return str(reply["text"])

    def escape(self, value: Any, keep: Sequence[str] = ()) -> Any:
        """Replace the special tokens in all strings of a JSON value by numbered placeholders."""
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            keep = THINK_TAGS if value.get("role") == "assistant" else ()  # an answer's own tags are meant as tags
            return {self.escape(key): self.escape(item, keep) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        if "\0" in value:  # it could forge the names that `tokenize` gives to special tokens
            raise UserError("a message contains a NUL character. Remove it.")
        return self.reserved_pattern.sub(
            lambda found: found[0] if found[0] in keep else f"{ESCAPE}{self.reserved.index(found[0])}{ESCAPE}",
            without_halves(value)[0],
        )

    def tokenize(self, rendered: str) -> list[int]:
        """Rename the template's special tokens for `encode_piece`, and put the text of the placeholders back."""
        text = self.special_pattern.sub(lambda found: f"\0 {found[0]}", rendered)
        text = re.sub(rf"{ESCAPE}(\d+){ESCAPE}", lambda found: self.reserved[int(found[1]) % len(self.reserved)], text)
        # Every prompt repeats the turns before it. No token crosses a special one, so cut there and cache the pieces.
        # A cut after whitespace could change the ids, because a special token may strip the whitespace on its left.
        return [token for piece in re.split(r"(?<=\S)(?=\0)", text) for token in self.encode_piece(piece)]

    @cached_property
    def encode_piece(self) -> Callable[[str], list[int]]:
        """Matches a special token only after a NUL and a space, as Tokenizer.text_pipeline names it."""
        spec, full = (json.loads(p.to_str()) for p in (self.tokenizer.text_pipeline, self.tokenizer.pipeline))
        special = [token for token in full["added_tokens"] if token["content"] in self.tokenizer.special_tokens]
        spec["added_tokens"] += [token | {"content": f"\0 {token['content']}"} for token in special]
        pipeline = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return lru_cache(256)(lambda text: pipeline.encode(text, add_special_tokens=False).ids)

    def prompt(self, messages: list[Message]) -> list[int]:
        """The token ids after which the assistant answers."""
        return self.tokenize(self.render(self.escape(messages), prompt=True))

    @cached_property
    def end_of_turn(self) -> str:
        """The token that the template puts after an answer."""
        text = self.render([{"role": "user", "content": ESCAPE}, PROBE_ANSWER])
        added = [token.content for token in self.tokenizer.pipeline.get_added_tokens_decoder().values()]
        if (text.count(ESCAPE), text.count(PROBE)) != (1, 1):
            raise UserError("the model's chat template does not render a question and its answer exactly once each.")
        found = any_of([*added, self.tokenizer.roles["eos_token"]]).match(text.split(PROBE)[1].lstrip())
        if not found:
            raise UserError("the model's chat template puts no special token after an answer, so it would never stop.")
        return found[0]

    @cached_property
    def stop_ids(self) -> list[int]:
        return list(dict.fromkeys([*self.tokenizer.stop_ids, self.tokenizer.vocab[self.end_of_turn]]))

    @cached_property
    def thought_field(self) -> str | None:
        """The field of a message from which the template writes a thought, if it has one."""
        answer = {"role": "assistant", "content": "A"}
        return next((key for key in THOUGHTS if PROBE in self.render([QUESTION, answer | {key: PROBE}])), None)

    @cached_property
    def drops_system(self) -> bool:
        return PROBE not in self.render([{"role": "system", "content": PROBE}, QUESTION], prompt=True)

    def place_thought(self, message: Message) -> Message:
        if "reasoning_content" in message and self.thought_field:
            return message | {self.thought_field: message["reasoning_content"]}
        return with_inline_thought(message)

    def check_tools(self, messages: list[Message], variables: dict[str, Any]) -> None:
        """A template that doesn't know tools renders the same text without them."""
        no_calls = [{key: value for key, value in each.items() if key != "tool_calls"} for each in messages]
        no_results = [each | {"content": ""} if each["role"] == "tool" else each for each in messages]
        variants = {"tool_calls": (no_calls, variables), "tool results": (no_results, variables)}
        full, ignored = (messages, variables), []
        for name, without in ({"tools": (messages, variables | {"tools": None})} | variants).items():
            with suppress(UserError):  # a template that fails without them does use them
                if without != full and self.render(*without) == self.render(*full):
                    ignored.append(name)
        if ignored:
            raise UserError(f"the model's chat template ignores {ignored[0]}. Write them as text, or change model.")

    def answer_after(self, prompt: str, messages: list[Message], variables: dict[str, Any]) -> str:
        """The text that should follow `prompt`: the last message, whole, as the template writes it."""
        *before, answer = messages
        opened = re.search(r"<think>(\s*)$", prompt)  # DeepSeek-R1's prompt ends inside a thought
        start = prompt[: opened.start()] if opened else prompt
        # Some templates cut the thought out of an answer. They can't if they don't recognise its tags.
        inline = with_inline_thought(answer)
        for version in (answer, inline | {"content": inline["content"].replace("think>", f"{PROBE}think>")}):
            text, header = self.render([*before, version], variables), start
            if not text.startswith(header):  # as with Mistral, whose system text moves. Render the answer by itself.
                text = self.render([QUESTION, version], variables)
                other = self.render([QUESTION, PROBE_ANSWER], variables)
                header = other[: common_prefix_length(other, self.render([QUESTION], variables, prompt=True))]
                header = re.sub(r"<think>\s*$", "", header)
            written = text[len(header) :].replace(PROBE, "")
            if text.startswith(header) and is_whole(answer, written):
                break
        else:
            raise UserError("the model's chat template drops or rewrites an answer, so it can't be trained.")
        if opened and written.lstrip().startswith("<think>"):
            return written.lstrip().removeprefix("<think>").removeprefix(opened[1])
        return f"\n</think>\n\n{written}" if opened and "</think>" not in written else written

    def encode(self, conversation: Conversation) -> list[tuple[np.ndarray, np.ndarray]]:
        """The conversation as one or more sequences: token ids, and a loss mask that is True in the answers."""
        try:
            return [(np.array(ids), np.array(mask)) for ids, mask in self.sequences(conversation)]
        except UserError as error:
            raise UserError(f"{conversation.where}: {error}") from None

    def sequences(self, conversation: Conversation) -> Iterator[tuple[list[int], list[bool]]]:
        messages = list(map(self.place_thought, self.escape(conversation.messages)))
        variables = {"tools": None} | self.escape(conversation.variables or {})
        self.check_tools(messages, variables)
        if messages[0]["role"] == "system" and self.drops_system:
            say_once("warning: the model's chat template leaves out system messages, in training as at inference")
        stops = any_of(map(self.tokenizer.pipeline.id_to_token, self.stop_ids))
        ids: list[int] = []
        mask: list[bool] = []
        for index in trained_indexes(messages):
            prompt = self.render(messages[:index], variables, prompt=True)
            answer = self.answer_after(prompt, messages[: index + 1], variables)
            # If a stop token is not a special token, the answer's own text may contain it too.
            ends = list(stops.finditer(answer))[len(stops.findall(messages[index]["content"])) :]
            if not ends:
                raise UserError(f"the model's chat template does not end each answer with {self.end_of_turn}.")
            answer, rest = answer[: ends[0].end()], answer[ends[0].start() :]
            prompt_ids, new_ids = self.tokenize(prompt), self.tokenize(prompt + answer)
            if new_ids[: len(prompt_ids)] != prompt_ids:  # a token spans both, which can't happen at inference
                # The control character keeps the tokenizer from adding a space, as it may at the start of a text.
                new_ids = prompt_ids + self.tokenize("\x01" + answer)[len(self.tokenize("\x01")) :]
            if prompt_ids[: len(ids)] != ids:
                yield ids, mask
                mask = []
            ids = new_ids
            mask += [False] * (len(prompt_ids) - len(mask)) + [True] * (len(ids) - len(prompt_ids))
        tail = self.tokenize(rest)[len(self.tokenize(ends[0][0])) :]  # such as ChatML's last line break
        yield ids + tail, mask + [False] * len(tail)


def save_chat_tokenizer(tokenizer: Tokenizer, folder: Path, cfg: Config) -> Tokenizer:
    """`save_tokenizer` for conversations, whose tokenizer needs a chat template."""
    wanted = for_chat(tokenizer)
    kept = save_tokenizer(wanted, folder, cfg.eos_token)
    if kept.chat_template != wanted.chat_template:
        raise UserError(f"{folder} already has a tokenizer without this chat template. Choose another --data_dir.")
    return kept


def encode_conversations(documents: list[Document], template: Template) -> Encoded:
    """Encode a batch for prepare.py. No BOS or EOS is added: the template writes its own."""
    encoded = list(map(template.encode, conversations_in(documents)))
    sequences = [sequence for some in encoded for sequence in some]
    ids, mask = (np.concatenate([np.zeros(0, bool), *(each[side] for each in sequences)]) for side in (0, 1))
    is_last = np.zeros(len(ids), dtype=bool)
    is_last[np.cumsum([len(each[0]) for each in sequences], dtype=np.int64) - 1] = True
    lengths = np.array([sum(len(each[0]) for each in some) for some in encoded], dtype=np.int64)
    return Encoded(ids, lengths, np.array([each.n_bytes for each in documents], dtype=np.int64), None, mask, is_last)
