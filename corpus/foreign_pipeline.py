"""Make a stranger's tokenizer.json say all that the files beside it ask for, so that it alone is the truth."""

import json
from typing import Any

import tokenizers

from common.errors import UserError, say_once
from common.token_settings import TokenSettings


def completed(pipeline: tokenizers.Tokenizer, settings: TokenSettings, source: object) -> tokenizers.Tokenizer:
    """A copy, with the tokens that transformers adds on loading, and with the BOS that is meant."""
    spec, vocab = json.loads(pipeline.to_str()), pipeline.get_vocab()
    before = json.dumps(spec)
    added = {token["content"]: token for token in spec["added_tokens"]}

    def add(content: str, token_id: int, special: bool) -> None:
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "special": special}
        vocab[content], added[content] = token_id, {"id": token_id, "content": content, **flags}

    # A pad token may be ordinary text, such as "!". Only one that is kept apart from the text becomes a control token.
    controls = [*settings.named.values(), *settings.listed]
    for token_id, token in sorted(settings.added.items()):
        if (content := token["content"]) not in vocab:
            if token_id != max(vocab.values()) + 1:
                raise UserError(
                    f"the files of {source} add {content!r} as id {token_id}, which is not the next free one."
                )
            add(content, token_id, token.get("special", content in controls))
        elif vocab[content] != token_id and content in added:
            say_once(f"warning: the files of {source} give {content!r} two ids. That of tokenizer.json counts.")
        elif content not in added and token.get("special"):
            add(content, vocab[content], True)
        if content in added:
            added[content] |= token | {"special": token.get("special", False) or added[content]["special"]}
    for content in controls:
        if content in added:
            added[content]["special"] = True
        elif content not in vocab and content != settings.named.get("eos_token"):  # which would need a row
            add(content, max(vocab.values()) + 1, True)
    spec["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    renumber(spec["post_processor"], vocab, source)
    if json.dumps(spec) != before:
        pipeline = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return with_meant_bos(pipeline, settings, source)


def renumber(processor: dict[str, Any] | None, vocab: dict[str, int], source: object) -> None:
    """A tokenizer that was trained anew keeps its parent's ids in its template. The names there are still right."""

    def id_of(token: str) -> int:
        if token not in vocab:
            raise UserError(f"{source} puts {token!r} around each text, and has no such token.")
        return vocab[token]

    for step in (processor or {}).get("processors", [processor] if processor else []):
        for entry in step.get("special_tokens", {}).values():
            entry["ids"] = list(map(id_of, entry["tokens"]))
        step |= {role: [step[role][0], id_of(step[role][0])] for role in ("cls", "sep") if role in step}


def with_meant_bos(pipeline: tokenizers.Tokenizer, settings: TokenSettings, source: object) -> tokenizers.Tokenizer:
    probe = pipeline.encode("a")
    is_added = [part is None for part in probe.sequence_ids] if 0 in probe.sequence_ids else [False]
    bos = probe.tokens[0] if is_added[0] else None
    if settings.is_causal and bos and is_added[1]:
        raise UserError(f"{source} starts each text with {probe.tokens[:2]}, and nanospark adds one BOS at most.")
    if settings.adds_bos is False and bos and not is_added[-1]:
        say_once(f"warning: {source} sets add_bos_token to false, but its tokenizer.json adds {bos}. That counts.")
    if closes_prompts := is_added[-1] and (settings.is_causal or settings.adds_bos):
        say_once(f"warning: {source} ends each text with {probe.tokens[-1]}. Here documents get an EOS, prompts none.")
    if settings.adds_bos and not bos:
        by_id = {token_id: token for token, token_id in pipeline.get_vocab().items()}
        if not (bos := settings.named.get("bos_token") or by_id.get(settings.role_ids.get("bos_token", -1))):
            raise UserError(f"{source} sets add_bos_token, and names no bos_token.")
    elif not closes_prompts:
        return pipeline
    mark, texts = {"SpecialToken": {"id": bos, "type_id": 0}}, [{"Sequence": {"id": x, "type_id": 0}} for x in "AB"]
    template = bos and {
        "type": "TemplateProcessing",
        "single": [mark, texts[0]],
        "pair": [mark, texts[0], mark, texts[1]],
        "special_tokens": {bos: {"id": bos, "ids": [pipeline.token_to_id(bos)], "tokens": [bos]}},
    }
    return tokenizers.Tokenizer.from_str(json.dumps(json.loads(pipeline.to_str()) | {"post_processor": template}))
