"""Messages to ids through a model's own template, and which of those ids are the assistant's.

Control tokens come from the template alone. A message's own are hidden while it renders, and stay text.
"""

import json
import re
import subprocess
import sys
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers

from chat import sandbox
from common.errors import UserError
from config import Config
from corpus.conversations import Conversation, Message
from corpus.foreign_tokenizers import named_templates
from corpus.records import Document
from corpus.sources import SplitCorpus, conversations_in
from corpus.tokenizer_training import sample_texts
from tokenizer import Tokenizer, load_tokenizer, tokenizer_for_folder, train_tokenizer
from tokens.writer import Encoded

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Unicode keeps these for a program's own use. Each stands on both sides of a number.
HIDDEN, END_OF_MESSAGE = "\ufdd0", "\ufdd1"


def default_template(tokenizer: Tokenizer) -> str | None:
    templates = named_templates(tokenizer.chat_template)
    if templates and "default" not in templates:
        raise UserError(f"this model's chat templates are {', '.join(templates)}. Name one of them default.")
    return templates.get("default")


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """With ChatML and its tokens where it has no template, and with the end of a turn among its stop tokens."""
    pipeline, template = tokenizers.Tokenizer.from_str(tokenizer.pipeline.to_str()), tokenizer.chat_template
    if not default_template(tokenizer):
        pipeline.add_special_tokens([tokenizers.AddedToken(token, normalized=False) for token in CHATML_TOKENS])
        opening = "" if tokenizer.bos_id is None else pipeline.id_to_token(tokenizer.bos_id)
        template = f"{{{{ {opening!r} }}}}" * bool(opening) + CHATML
    chatting = Tokenizer(pipeline, tokenizer.roles, tokenizer.recipe, template, tokenizer.settings)
    stop_ids = [*tokenizer.stop_ids, chatting.vocab[Template(chatting).end_of_turn]]
    return Tokenizer(
        pipeline, tokenizer.roles, tokenizer.recipe, template, replace(chatting.settings, stop_ids=stop_ids)
    )


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of the beginning that both have."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (left, right) in pairs if left != right), min(len(one), len(other)))


def any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


class Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (source := default_template(tokenizer)):
            raise UserError("this model has no chat template. configs/chat.py teaches it to chat, and gives it one.")
        self.tokenizer, self.source = tokenizer, source
        self.hideable = [*sorted(tokenizer.special_tokens), HIDDEN, END_OF_MESSAGE]
        self.to_hide, self.controls = any_of(self.hideable), any_of(self.hideable[:-2])
        self.lead_ins: dict[str, str] = {}
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([sys.executable, "-P", sandbox.__file__], stdin=pipe, stdout=pipe, text=True)
        weakref.finalize(self, self.process.__exit__, None, None, None)

    def render(self, messages: list[Message], for_answer: bool = False) -> str:
        variables = {"messages": messages, "add_generation_prompt": for_answer, "tools": None, "documents": None}
        assert self.process.stdin and self.process.stdout
        print(json.dumps([self.source, self.tokenizer.roles | variables]), file=self.process.stdin, flush=True)
        too_slow = json.dumps({"error": f"it takes over {sandbox.MAX_SECONDS} seconds"})
        if "error" in (answer := json.loads(self.process.stdout.readline() or too_slow)):
            raise UserError(f"the model's chat template fails: {answer['error']}")
        return str(answer["text"])

    def hidden(self, messages: list[Message]) -> list[Message]:
        if any("\0" in message["content"] for message in messages):  # with which it could spell a control token below
            raise UserError("a message has a NUL character, which is no text. Remove it.")
        hide = lambda found: f"{HIDDEN}{self.hideable.index(found[0])}{HIDDEN}"  # noqa: E731
        return [message | {"content": self.to_hide.sub(hide, message["content"])} for message in messages]

    def spelled(self, rendered: str) -> str:
        """For `pipeline`: the template's control tokens get their secret names, and the hidden ones come back."""
        named = self.controls.sub(lambda found: f"\0 {found[0]}", rendered)
        return re.sub(rf"{HIDDEN}(\d+){HIDDEN}", lambda found: self.hideable[int(found[1]) % len(self.hideable)], named)

    @cached_property
    def pipeline(self) -> tokenizers.Tokenizer:
        """It knows a control token only by the name that Tokenizer.text_pipeline gives it, which no text spells."""
        spec, added = (json.loads(p.to_str()) for p in (self.tokenizer.text_pipeline, self.tokenizer.pipeline))
        controls = [token for token in added["added_tokens"] if token["content"] in self.tokenizer.special_tokens]
        spec["added_tokens"] += [token | {"content": f"\0 {token['content']}"} for token in controls]
        return tokenizers.Tokenizer.from_str(json.dumps(spec))

    def prompt(self, messages: list[Message]) -> list[int]:
        """The ids after which the assistant answers."""
        return list(
            self.pipeline.encode(self.spelled(self.render(self.hidden(messages), True)), add_special_tokens=False).ids
        )

    def pieces(self, messages: list[Message], for_answer: bool = False) -> tuple[list[str], list[int]]:
        """The rendered text, divided where the text of a message ends, and the numbers of those messages.

        Rendering ever longer beginnings would not tell: many templates treat the last turn apart.
        """
        marked = []
        for number, message in enumerate(messages):
            text = message["content"].rstrip()  # so that the template may still trim it
            mark = f"{END_OF_MESSAGE}{number}{END_OF_MESSAGE}" * (message["role"] != "system")
            marked.append(message | {"content": text + mark + message["content"][len(text) :]})
        parts = re.split(rf"{END_OF_MESSAGE}(\d+){END_OF_MESSAGE}", self.render(marked, for_answer))
        return parts[::2], list(map(int, parts[1::2]))

    @cached_property
    def end_of_turn(self) -> str:
        pieces, numbers = self.pieces([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}])
        added = [token.content for token in self.tokenizer.pipeline.get_added_tokens_decoder().values()]
        if numbers != [0, 1]:
            raise UserError("the model's chat template does not write a question and its answer, once each.")
        if not (found := any_of([*added, self.tokenizer.roles["eos_token"]]).match(pieces[-1].lstrip())):
            raise UserError("the model's chat template ends an answer with no token of its own, so none would stop.")
        return found[0]

    def answers_in(self, messages: list[Message]) -> tuple[str, list[tuple[int, int]]]:
        """The spelled text, and where each answer lies in it: from the end of its prompt through its end of turn."""
        pieces, numbers = self.pieces(messages := self.hidden(messages))
        spoken = [number for number, message in enumerate(messages) if message["role"] != "system"]
        if numbers != spoken or "".join(pieces) != self.render(messages):
            raise UserError(
                "the model's chat template leaves out or rewrites a message, so its answers can't be found."
            )
        pieces, spans, at = list(map(self.spelled, pieces)), [], 0
        closing = re.compile(r"\s*" + re.escape(self.spelled(self.end_of_turn)))
        for place, number in enumerate(numbers):
            if messages[number]["role"] == "assistant":
                if messages[number - 1]["role"] == "system":
                    raise UserError("an answer follows a system message. Put that message before the user's.")
                if not (closed := closing.match(pieces[place + 1])):
                    raise UserError(f"the model's chat template does not end each answer with {self.end_of_turn}.")
                lead_in = shared_length(self.lead_in(messages[:number]), pieces[place].lstrip())
                start = at + len(pieces[place]) - len(pieces[place].lstrip()) + lead_in
                spans.append((start, at + len(pieces[place]) + closed.end()))
            at += len(pieces[place])
        return "".join(pieces), spans

    def lead_in(self, before: list[Message]) -> str:
        """What a prompt has after the text of its last message."""
        if (role := before[-1]["role"]) not in self.lead_ins:
            self.lead_ins[role] = self.spelled(self.pieces(before, for_answer=True)[0][-1]).lstrip()
        return self.lead_ins[role]

    def encode(self, conversations: list[Conversation]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each one's ids, and True for those that are scored."""
        texts, all_spans, encoded = [], [], []
        for conversation in conversations:
            try:
                text, spans = self.answers_in(conversation.messages)
            except UserError as error:
                raise UserError(f"{conversation.where}: {error}") from None
            texts.append(text)
            all_spans.append(spans)
        for encoding, spans in zip(self.pipeline.encode_batch(texts, add_special_tokens=False), all_spans, strict=True):
            (starts, ends), scored = np.array(encoding.offsets).T, np.zeros(len(encoding), dtype=bool)
            for start, end in spans:
                scored |= (ends > start) & (starts < end)
            encoded.append((np.array(encoding.ids), scored))
        return encoded


# What prepare.py does otherwise for conversations: their tokenizer has a template, and they are encoded through it.


def tokenizer_for_chat_folder(cfg: Config, folder: Path, named: Tokenizer | None) -> Tokenizer:
    if cfg.max_doc_tokens or cfg.denoises:
        raise UserError("conversations are for objective=causal, and seq_len cuts them, not max_doc_tokens.")
    if not named and (folder / "tokenizer.json").exists():
        named = load_tokenizer(folder, cfg.eos_token)
    chatting = for_chat(named or train_tokenizer(cfg, sample_texts(SplitCorpus(cfg))[0]))

    def check(tokenizer: Tokenizer) -> None:
        if tokenizer.chat_template != chatting.chat_template:
            raise UserError(f"{folder} already has a tokenizer, without this chat template. Choose another --data_dir.")

    return tokenizer_for_folder(cfg, folder, chatting, check=check)


def encode_conversations(documents: list[Document], template: Template) -> Encoded:
    """With no BOS and no EOS but the template's own."""
    encoded = template.encode(conversations_in(documents))
    ids, scored = (np.concatenate([np.zeros(0, bool), *(pair[side] for pair in encoded)]) for side in (0, 1))
    lengths, n_bytes = [len(pair[0]) for pair in encoded], [document.n_bytes for document in documents]
    return Encoded(ids, np.array(lengths, dtype=np.int64), np.array(n_bytes, dtype=np.int64), None, scored)
