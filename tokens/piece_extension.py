"""Add tokens to a WordPiece or a Unigram tokenizer, which has a list of pieces and no merges.

The new pieces are the characters that it lacks, and then the runs of old pieces that BPE would join first.
"""

import json

from tokenizer import Tokenizer
from tokens.bpe_extension import frequent_characters, learn_merges, rebuilt


def extend_pieces(base: Tokenizer, texts: list[str], n_tokens: int, min_frequency: int) -> Tokenizer:
    """`base` with up to `n_tokens` more, numbered after all of its own."""
    spec = json.loads(base.pipeline.to_str())
    model, is_unigram = spec["model"], spec["model"]["type"] == "Unigram"
    prefix = model.get("continuing_subword_prefix", "")
    scores = dict(model["vocab"]) if is_unigram else {}  # log-probabilities, of which WordPiece has none
    rarest = min(scores.values(), default=0.0)
    scores = {token: scores.get(token, rarest) for token in sorted(base.vocab, key=base.vocab.__getitem__)}

    def so_far() -> Tokenizer:
        model["vocab"] = list(scores.items()) if is_unigram else {token: n for n, token in enumerate(scores)}
        return rebuilt(base, spec)

    for character in unknown_characters(base, texts, min_frequency):
        for piece in (character, prefix + character):
            if len(scores) < len(base.vocab) + n_tokens // 2:  # the other half is left for longer pieces
                scores.setdefault(piece, rarest)
    for left, right in learn_merges(so_far(), texts, 2 * n_tokens + 100, min_frequency):
        # In these, each old piece still has its prefix.
        left, right = (part[:1] + part[1:].replace(prefix, "") for part in (left, right))
        if len(scores) < len(base.vocab) + n_tokens and left in scores and right in scores:
            # No more frequent than its rarer half, and still likelier than the two apart.
            scores.setdefault(left + right.removeprefix(prefix), min(scores[left], scores[right]))
    return so_far()


def unknown_characters(base: Tokenizer, texts: list[str], min_frequency: int) -> list[str]:
    """The commonest first. Each is tried at the start of a word, and inside one."""
    unknown = base.vocab[base.roles["unk_token"]]
    return [letter for letter in frequent_characters(base, texts, min_frequency) if unknown in base.encode(2 * letter)]
