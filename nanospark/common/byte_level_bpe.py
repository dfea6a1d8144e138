"""Convert between two forms of a byte-level BPE: tiktoken's ranked byte strings, and the merges of tokenizers."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from nanospark.common.errors import UserError, first_line

GPT2_PATTERN = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
# An equivalent regex, which is faster in tiktoken.
FAST_GPT2_PATTERN = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""

# A token is stored as printable characters: a printable byte stands for itself, and the rest move above 255.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_TO_CHAR = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_CHAR_TO_BYTE = {char: byte for byte, char in _BYTE_TO_CHAR.items()}


def to_token(content: bytes) -> str:
    """Bytes as the printable string that tokenizers stores.

    >>> to_token(b" a")
    'Ġa'
    """
    return content.decode("latin-1").translate(_BYTE_TO_CHAR)


def to_bytes(token: str) -> bytes:
    return token.translate(_CHAR_TO_BYTE).encode("latin-1")


def every_merge(vocab: dict[str, int]) -> list[tuple[str, str]]:
    """All pairs of tokens that concatenate to a third token, lowest rank first. tiktoken merges any such pair."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def from_tiktoken(name: str) -> Tokenizer:
    """A tokenizers pipeline that gives the ids of the tiktoken encoding `name`."""
    import tiktoken

    if name not in tiktoken.list_encoding_names():
        raise UserError(f"tiktoken has no encoding {name!r}. It has {', '.join(tiktoken.list_encoding_names())}.")
    try:
        encoding = tiktoken.get_encoding(name)
    except Exception as error:
        raise UserError(
            f"tiktoken could not download {name} ({first_line(error)[:80]}). Check the network, "
            "or name a tokenizer.json."
        ) from None
    vocab = {to_token(content): rank for content, rank in encoding._mergeable_ranks.items()}
    specials = {rank: token for token, rank in reversed(encoding._special_tokens.items())}  # some ids have two names
    # Special tokens go into the vocabulary too, or tokenizers would renumber those that follow a gap.
    model = models.BPE(
        vocab | {token: rank for rank, token in specials.items()}, every_merge(vocab), ignore_merges=True
    )
    pipeline = Tokenizer(model)
    if encoding._pat_str in (GPT2_PATTERN, FAST_GPT2_PATTERN):
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        # In tokenizers' regex dialect {1,3}+ repeats instead of being possessive, and $ ends a line.
        pattern = encoding._pat_str.replace("{1,3}+", "{1,3}").replace("+$", r"+\z")
        split = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    pipeline.decoder = decoders.ByteLevel()
    pipeline.add_special_tokens([AddedToken(specials[rank], special=True) for rank in sorted(specials)])
    return pipeline
