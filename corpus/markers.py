"""Notice text that often spells a control token, as a file does that has <|endoftext|> between its documents."""

import re
from collections import Counter
from collections.abc import Iterable

from common.errors import say

GENERIC = r"<\|\w+\|>"
SAMPLE_CHARS, HEAD_CHARS = 2**18, 2**14  # of each batch, and of each document in it if there are many
OFTEN = 3, 50_000  # at least so many, and one in so many characters


class Markers:
    def __init__(self, special_tokens: Iterable[str]) -> None:
        others = sorted(token for token in special_tokens if len(token) > 3 and not re.fullmatch(GENERIC, token))
        self.pattern = re.compile("|".join([GENERIC, *map(re.escape, others)]))
        self.counts: Counter[str] = Counter()
        self.n_chars = 0

    def see(self, texts: list[str]) -> None:
        head = max(HEAD_CHARS, SAMPLE_CHARS // max(len(texts), 1))
        stride = sum(min(len(text), head) for text in texts) // (SAMPLE_CHARS + 1) + 1
        sample = "\n".join(text[:head] for text in texts[::stride])
        self.counts.update(self.pattern.findall(sample))
        self.n_chars += len(sample)

    def warnings(self) -> list[str]:
        return [
            f"the text often spells {token}, which stays ordinary text and is not that token. "
            f"If it divides documents, give --separator='{token}'."
            for token, count in self.counts.most_common(1)
            if count >= OFTEN[0] and count * OFTEN[1] >= self.n_chars
        ]


def warn_of_markers(texts: list[str], special_tokens: Iterable[str]) -> None:
    markers = Markers(special_tokens)
    markers.see(texts)
    for warning in markers.warnings():
        say(f"warning: {warning}")
