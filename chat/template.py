"""Turn a conversation into token ids with the model's chat template, and mark the tokens of the answers.

Only the template may produce special tokens. If a message contains one, such as <|im_end|>, it is replaced by a
placeholder while the template renders, and is then tokenized as ordinary text.
"""

import json
import re
import subprocess
import sys
import weakref
from collections.abc import Iterable, Sequence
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
ESCAPE, MESSAGE_END = "\ufdd0", "\ufdd1"  # Unicode reserves these for internal use. We put them around a number.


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


def common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(one), len(other)))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


class Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (source := default_template(tokenizer)):
            raise UserError("this model has no chat template. Tune it with configs/chat.py, which gives it one.")
        self.tokenizer, self.source = tokenizer, source
        self.reserved = [*sorted(tokenizer.special_tokens), ESCAPE, MESSAGE_END]
        self.reserved_pattern, self.special_pattern = any_of(self.reserved), any_of(tokenizer.special_tokens)
        self.generation_prompts: dict[str, str] = {}  # by the role of the message before the answer
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([sys.executable, "-P", sandbox.__file__], stdin=pipe, stdout=pipe, text=True)
        weakref.finalize(self, self.process.__exit__, None, None, None)

    def render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        variables = dict(messages=messages, add_generation_prompt=add_generation_prompt, tools=None, documents=None)
        assert self.process.stdin and self.process.stdout
        print(json.dumps([self.source, self.tokenizer.roles | variables]), file=self.process.stdin, flush=True)
        timed_out = json.dumps({"error": f"it takes over {sandbox.MAX_SECONDS} seconds"})
        if "error" in (reply := json.loads(self.process.stdout.readline() or timed_out)):
            raise UserError(f"the model's chat template fails: {reply['error']}")
        return str(reply["text"])

    def escape(self, messages: list[Message]) -> list[Message]:
        """Replace the special tokens inside the messages by numbered placeholders."""
        if any("\0" in message["content"] for message in messages):  # it could forge the names that `unescape` gives
            raise UserError("a message contains a NUL character. Remove it.")
        placeholder = lambda found: f"{ESCAPE}{self.reserved.index(found[0])}{ESCAPE}"  # noqa: E731
        return [each | {"content": self.reserved_pattern.sub(placeholder, each["content"])} for each in messages]

    def unescape(self, rendered: str) -> str:
        """Rename the template's special tokens for `pipeline`, and put the text of the placeholders back."""
        text = self.special_pattern.sub(lambda found: f"\0 {found[0]}", rendered)
        return re.sub(rf"{ESCAPE}(\d+){ESCAPE}", lambda found: self.reserved[int(found[1]) % len(self.reserved)], text)

    @cached_property
    def pipeline(self) -> tokenizers.Tokenizer:
        """Matches a special token only after a NUL and a space, as Tokenizer.text_pipeline names it."""
        spec, full = (json.loads(p.to_str()) for p in (self.tokenizer.text_pipeline, self.tokenizer.pipeline))
        special = [token for token in full["added_tokens"] if token["content"] in self.tokenizer.special_tokens]
        spec["added_tokens"] += [token | {"content": f"\0 {token['content']}"} for token in special]
        return tokenizers.Tokenizer.from_str(json.dumps(spec))

    def prompt(self, messages: list[Message]) -> list[int]:
        """The token ids after which the assistant answers."""
        text = self.unescape(self.render(self.escape(messages), add_generation_prompt=True))
        return list(self.pipeline.encode(text, add_special_tokens=False).ids)

    def split(self, messages: list[Message], add_generation_prompt: bool = False) -> tuple[list[str], list[int]]:
        """The rendered text, split where each message's content ends, and the indexes of those messages."""
        marked = []
        for index, message in enumerate(messages):
            text = message["content"].rstrip()  # the mark goes before trailing spaces, which a template may trim
            mark = "" if message["role"] == "system" else f"{MESSAGE_END}{index}{MESSAGE_END}"
            marked.append(message | {"content": text + mark + message["content"][len(text) :]})
        parts = re.split(rf"{MESSAGE_END}(\d+){MESSAGE_END}", self.render(marked, add_generation_prompt))
        return parts[::2], list(map(int, parts[1::2]))

    @cached_property
    def end_of_turn(self) -> str:
        """The token that the template puts after an answer."""
        pieces, indexes = self.split([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}])
        added = [token.content for token in self.tokenizer.pipeline.get_added_tokens_decoder().values()]
        if indexes != [0, 1]:
            raise UserError("the model's chat template does not render a question and its answer exactly once each.")
        if not (found := any_of([*added, self.tokenizer.roles["eos_token"]]).match(pieces[-1].lstrip())):
            raise UserError("the model's chat template puts no special token after an answer, so it would never stop.")
        return found[0]

    @cached_property
    def stop_ids(self) -> list[int]:
        return list(dict.fromkeys([*self.tokenizer.stop_ids, self.tokenizer.vocab[self.end_of_turn]]))

    def find_answers(self, messages: list[Message]) -> tuple[str, list[tuple[int, int]]]:
        """The text to tokenize, and each answer's span in it: from the end of its prompt through its end of turn."""
        pieces, indexes = self.split(messages := self.escape(messages))
        expected = [index for index, message in enumerate(messages) if message["role"] != "system"]
        if indexes != expected or "".join(pieces) != self.render(messages):
            raise UserError("the model's chat template drops or rewrites a message, so the answers can't be found.")
        pieces, spans, end = list(map(self.unescape, pieces)), [], 0
        closing = re.compile(r"\s*" + re.escape(self.unescape(self.end_of_turn)))
        for index, piece, next_piece in zip(indexes, pieces, pieces[1:], strict=False):
            end += len(piece)
            if messages[index]["role"] == "assistant":
                if (role := messages[index - 1]["role"]) == "system":
                    raise UserError("an answer follows a system message. Put that message before the user's.")
                if not (closed := closing.match(next_piece)):
                    raise UserError(f"the model's chat template does not end each answer with {self.end_of_turn}.")
                if role not in self.generation_prompts:
                    self.generation_prompts[role] = self.unescape(self.split(messages[:index], True)[0][-1]).lstrip()
                start = end - len(piece.lstrip()) + common_prefix_length(self.generation_prompts[role], piece.lstrip())
                spans.append((start, end + closed.end()))
        return "".join(pieces), spans

    def encode(self, conversations: list[Conversation]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each conversation's token ids, and its loss mask, which is True in the answers."""
        rendered, encoded = [], []
        for conversation in conversations:
            try:
                rendered.append(self.find_answers(conversation.messages))
            except UserError as error:
                raise UserError(f"{conversation.where}: {error}") from None
        encodings = self.pipeline.encode_batch([text for text, _ in rendered], add_special_tokens=False)
        for encoding, (_, spans) in zip(encodings, rendered, strict=True):
            starts, ends = np.array(encoding.offsets).T
            mask = np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)
            encoded.append((np.array(encoding.ids), mask))
        return encoded


def tokenizer_for_chat_folder(cfg: Config, folder: Path, named: Tokenizer | None) -> Tokenizer:
    """The tokenizer with which prepare.py encodes conversations: the usual one, with a chat template."""
    if cfg.max_doc_tokens or cfg.objective != "causal":
        raise UserError("conversations need objective=causal, and are cut by seq_len, not by max_doc_tokens.")
    if not named and (folder / "tokenizer.json").exists():
        named = load_tokenizer(folder, cfg.eos_token)
    wanted = for_chat(named or train_tokenizer(cfg, sample_texts(SplitCorpus(cfg))[0]))
    if (tokenizer := tokenizer_for_folder(cfg, folder, wanted)).chat_template != wanted.chat_template:
        raise UserError(f"{folder} already has a tokenizer without this chat template. Choose another --data_dir.")
    return tokenizer


def encode_conversations(documents: list[Document], template: Template) -> Encoded:
    """Encode a batch for prepare.py. No BOS or EOS is added: the template writes its own."""
    encoded = template.encode(conversations_in(documents))
    ids, mask = (np.concatenate([np.zeros(0, bool), *(pair[side] for pair in encoded)]) for side in (0, 1))
    lengths, n_bytes = [len(pair[0]) for pair in encoded], [document.n_bytes for document in documents]
    return Encoded(ids, np.array(lengths, dtype=np.int64), np.array(n_bytes, dtype=np.int64), None, mask)
