"""Hold a conversation with a model, reusing the KV cache from turn to turn."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch

from chat.template import Template, common_prefix_length
from common.errors import UserError, say
from corpus.conversations import Message
from generate import TextStream, one_token_kernels, pick
from model import KVCache, Llama
from runtime.device import fastest_backends, without_cudnn_attention
from tokenizer import Tokenizer

MAX_CONTEXT = 8192  # the KV cache is allocated up front, and a model's own context may be 131,072 tokens


class Chat:
    def __init__(self, model: Llama, tokenizer: Tokenizer, system: str = "", seed: int = 0) -> None:
        self.model, self.tokenizer, self.template = model, tokenizer, Template(tokenizer)
        self.context, self.generator = min(model.config.seq_len, MAX_CONTEXT), torch.Generator().manual_seed(seed)
        self.system: list[Message] = [{"role": "system", "content": system}] if system else []
        self.turns: list[Message] = []
        self.caches = [KVCache(self.context) for _ in model.layers]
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

    def next_logits(self, ids: list[int]) -> torch.Tensor:
        """Reuses the cache as far as it matches `ids`, because a template may rewrite an earlier turn."""
        n_kept, device = common_prefix_length(self.cached_ids, ids[:-1]), self.model.frequencies.device
        for cache in self.caches:
            cache.length = n_kept
        with fastest_backends(device, self.model.config.dim) if len(ids) - n_kept >= 128 else nullcontext():
            hidden = self.model.hidden_states(torch.tensor([ids[n_kept:]], device=device), None, self.caches)
        self.cached_ids = list(ids)
        return self.model.logits(hidden[:, -1])[:, : self.tokenizer.vocab_size]

    @torch.inference_mode()
    def answer(
        self, text: str, max_new_tokens: int = 200, temperature: float = 0.8, top_k: int = 0, top_p: float = 1.0
    ) -> Iterator[str]:
        """Yields the answer piece by piece, as it is generated."""
        question, answer = {"role": "user", "content": text}, ""
        ids = self.prompt_for(question, min(max_new_tokens, self.context // 4))
        stream, limit = TextStream(self.tokenizer, ids), min(max_new_tokens, self.context - len(ids))
        with one_token_kernels(self.model), without_cudnn_attention():
            for _ in range(limit):
                ids.append(int(pick(self.next_logits(ids), temperature, top_k, top_p, self.generator)))
                if ids[-1] in self.template.stop_ids:
                    break
                # Some templates put a space before an answer, which is not part of it.
                piece = stream.add(ids[-1]) if answer else stream.add(ids[-1]).lstrip(" ")
                answer += piece
                yield piece
            else:
                say(f"\n(cut short by {'--max_new_tokens' if limit == max_new_tokens else 'the context'})")
        self.turns += [question, {"role": "assistant", "content": answer}]


def print_answer(chat: Chat, text: str, **sampling: Any) -> None:
    for piece in chat.answer(text, **sampling):
        print(piece, end="", flush=True)
    print(flush=True)


def talk(chat: Chat, prompts: tuple[str, ...], interactive: bool, **sampling: Any) -> None:
    """Answer the prompts. Then, if interactive, answer each line of stdin until Ctrl-D."""
    for text in prompts:
        print_answer(chat, text, **sampling)
    while interactive:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline().decode(errors="replace")):
            return
        try:
            if line.strip():
                print_answer(chat, line.rstrip("\r\n"), **sampling)
        except UserError as error:
            say(f"error: {error}")
