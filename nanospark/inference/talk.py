"""Hold a conversation with a model, reusing the KV cache from turn to turn."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from model import Llama
from nanospark.common.errors import UserError, say
from nanospark.common.tokenizer_files import Tokenizer, common_prefix_length
from nanospark.inference.decoding import decode, text_stream
from nanospark.text_readers.conversations import Message
from nanospark.token_files.chat_template import Template

MAX_CONTEXT = 8192  # the KV cache is allocated up front, and a model's own context may be 131,072 tokens


class Chat:
    def __init__(self, model: Llama, tokenizer: Tokenizer, system: str = "", seed: int = 0) -> None:
        self.model, self.tokenizer, self.template = model, tokenizer, Template(tokenizer)
        self.context = min(model.config.seq_len, MAX_CONTEXT)
        self.draw = partial(torch.rand, 1, generator=torch.Generator().manual_seed(seed))
        self.system: list[Message] = [{"role": "system", "content": system}] if system else []
        self.turns: list[Message] = []
        self.caches = model.new_caches(self.context)
        self.cached_ids: list[int] = []

    def prompt_for(self, question: Message, room: int) -> list[int]:
        """The prompt's ids. The oldest turns are dropped until `room` tokens are left for the answer."""
        for n_dropped in range(0, len(self.turns) + 1, 2):
            ids = self.template.prompt([*self.system, *self.turns[n_dropped:], question])
            if len(ids) + room <= self.context:
                break
        if len(ids) >= self.context:
            raise UserError(f"this message makes a prompt of {len(ids):,} tokens, and the context is {self.context:,}.")
        if n_dropped:
            say(f"(the context is full: the oldest {n_dropped} turns are forgotten)")
            del self.turns[:n_dropped]
        return ids

    def answer(self, text: str, max_new_tokens: int = 200, temperature: float = 0.8, **sampling: Any) -> Iterator[str]:
        """Yields the answer piece by piece, as it is generated."""
        question, answer = {"role": "user", "content": text}, ""
        ids = self.prompt_for(question, min(max_new_tokens, self.context // 4))
        stream, limit = text_stream(self.tokenizer, ids), min(max_new_tokens, self.context - len(ids))
        # Reuse the cache as far as it matches, because a template may rewrite an earlier turn.
        n_kept = common_prefix_length(self.cached_ids[: self.caches[0].length], ids[:-1])
        for cache in self.caches:
            cache.length = n_kept
        self.cached_ids, sampling["temperature"] = ids, temperature
        texts, n_ids = {0: ids[n_kept:]}, self.tokenizer.vocab_size
        steps = decode(self.model, self.caches, texts, n_ids, self.draw, limit, **sampling)
        for token in (step[0] for step in itertools.islice(steps, limit)):
            ids.append(token)
            if token in self.template.stop_ids:
                break
            # Some templates put a space before an answer, which is not part of it.
            piece = stream(token) if answer else stream(token).lstrip(" ")
            answer += piece
            yield piece
        else:
            say(f"\n(cut short by {'--max_new_tokens' if limit == max_new_tokens else 'the context'})")
        self.turns += [question, {"role": "assistant", "content": answer}]


def print_answer(chat: Chat, text: str, **sampling: Any) -> None:
    for piece in chat.answer(text, **sampling):
        print(piece, end="", flush=True)
    print(flush=True)
