"""For each denoising objective: passages of text to a batch, whose shapes follow from the config alone."""

import math

import numpy as np

from config import Config
from denoise.corruptions import (
    SampleRNG,
    choose_groups,
    choose_spans,
    choose_suffix,
    choose_tokens,
    cut_long_words,
    disguise,
    frame,
    infill,
    is_real,
    ngram_starts,
    permute_sentences,
    swap_segments,
    with_sentinels,
)
from denoise.vocabulary import MODES, Vocabulary, most_spans, span_recipes
from runtime.loss import IGNORE
from tokens.passages import Passages

Arrays = dict[str, np.ndarray]
LONGEST_NGRAM = 3
SPARE_TARGETS = 4  # for the sentinels of spans that the end of a document cuts in two


def n_targets(cfg: Config) -> int:
    """The most targets that a row has."""
    if not cfg.has_decoder:
        return math.ceil(cfg.noise * cfg.window)
    if cfg.objective == "bart":
        return cfg.seq_len
    most = max(math.ceil(rate * cfg.window) + most_spans(cfg.window, span, rate) for _, span, rate in span_recipes(cfg))
    return -(-(most + 1 + SPARE_TARGETS) // 8) * 8


def text_of(rows: Passages, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray, SampleRNG]:
    """Without the EOS that may end a row, since every row gets a closing token anyway."""
    last = rows.tokens[np.arange(len(rows.tokens)), rows.lengths - 1]
    closed = (last == vocabulary.tokenizer.eos_id) & (rows.lengths > 0)
    return rows.tokens, rows.lengths - closed, SampleRNG(rows.seeds, rows.samples)


def free_of(tokens: np.ndarray, lengths: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    return vocabulary.is_ordinary.take(tokens) & is_real(lengths, tokens.shape[1])


def masked(tokens: np.ndarray, chosen: np.ndarray, vocabulary: Vocabulary, cfg: Config, rng: SampleRNG) -> Arrays:
    """Targets are listed with their `places`, so that the head runs on the chosen tokens alone."""
    flat = np.flatnonzero(chosen)
    listed = is_real(np.count_nonzero(chosen, axis=1), n_targets(cfg))
    places, targets = np.zeros(listed.shape, dtype=np.int64), np.full(listed.shape, IGNORE)
    places[listed], targets[listed] = flat % tokens.shape[1], tokens.take(flat)
    mask_id = vocabulary.ids["mask"]
    tokens.put(
        flat, mask_id if cfg.objective == "electra" else disguise(targets, mask_id, vocabulary.ordinary, rng)[listed]
    )
    return {"inputs": tokens, "places": places, "targets": targets}


def roberta(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    tokens, lengths, rng = text_of(rows, vocabulary)
    tokens, lengths = frame(tokens, lengths, vocabulary.ids["cls"], vocabulary.ids["sep"])
    chosen = choose_tokens(free_of(tokens, lengths, vocabulary), cfg.noise, rng)
    return masked(tokens, chosen, vocabulary, cfg, rng) | {"lengths": lengths}


def electra(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    """The generator samples on the device, with `draws` from here, so that it too depends on the sample alone."""
    tokens, lengths, rng = text_of(rows, vocabulary)
    tokens, lengths = frame(tokens, lengths, vocabulary.ids["cls"], vocabulary.ids["sep"])
    free = free_of(tokens, lengths, vocabulary)
    batch = masked(tokens.copy(), choose_tokens(free, cfg.noise, rng), vocabulary, cfg, rng)
    draws = rng.uniform("generator", n_targets(cfg)).astype(np.float32)
    return batch | {"lengths": lengths, "originals": tokens, "judged": free, "draws": draws}


def bert(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    """Also ALBERT, which masks runs of words."""
    tokens, lengths, rng = text_of(rows, vocabulary)
    tokens, lengths, swapped, may_swap = swap_segments(tokens, lengths, rows.marks, vocabulary.ids["sep"], rng)
    tokens, lengths = frame(tokens, lengths, vocabulary.ids["cls"], vocabulary.ids["sep"])
    free = free_of(tokens, lengths, vocabulary)
    starts = cut_long_words(vocabulary.starts_word.take(tokens) | ~free)
    if cfg.objective == "albert":
        starts = ngram_starts(starts, LONGEST_NGRAM, rng)
    batch = masked(tokens, choose_groups(free, starts, cfg.noise, rng), vocabulary, cfg, rng)
    return batch | {"lengths": lengths, "swapped": np.where(may_swap, swapped, IGNORE)}


def for_decoder(text: np.ndarray, lengths: np.ndarray, eos_id: int) -> Arrays:
    """The decoder starts from an EOS, and learns to end with one. A row with nothing to predict is not scored."""
    targets, n_scored = frame(text, lengths, None, eos_id)
    scored = is_real(n_scored * (lengths > 0), targets.shape[1])
    decoder_inputs = np.pad(text, ((0, 0), (1, 0)), constant_values=eos_id)
    return {"decoder_inputs": decoder_inputs, "targets": np.where(scored, targets, IGNORE)}


def bart(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    tokens, lengths, rng = text_of(rows, vocabulary)
    shuffled, eos_id = permute_sentences(tokens, lengths, rows.marks, rng), vocabulary.tokenizer.eos_id
    free = free_of(shuffled, lengths, vocabulary)
    holed = infill(shuffled, lengths, free, cfg.noise, cfg.mean_span, vocabulary.ids["mask"], rng)
    inputs, input_lengths = frame(*holed, None, eos_id)
    return {"inputs": inputs, "lengths": input_lengths} | for_decoder(tokens, lengths, eos_id)


def t5(rows: Passages, vocabulary: Vocabulary, cfg: Config) -> Arrays:
    """Also UL2, in which each row draws one of several denoisers, and says which by its first token."""
    tokens, lengths, rng = text_of(rows, vocabulary)
    free, recipes, eos_id = free_of(tokens, lengths, vocabulary), span_recipes(cfg), vocabulary.tokenizer.eos_id
    drawn = rng.bits("denoiser", 1)[:, 0] % len(recipes)
    modes, spans, rates = (np.array(column)[drawn] for column in zip(*recipes, strict=True))
    chosen = choose_spans(free, rates, spans, rng)
    if cfg.objective == "ul2":
        chosen = np.where((modes == "[S]")[:, None], choose_suffix(free, rates, rng), chosen)
    source, target = with_sentinels(tokens, lengths, chosen, vocabulary.sentinels, n_targets(cfg) - 1)
    batch, first = for_decoder(*target, eos_id), None
    if cfg.objective == "ul2":
        first = np.array([vocabulary.tokenizer.vocab[mode] for mode in modes])
        batch["modes"] = modes[:, None] == np.array(MODES)
    batch["inputs"], batch["lengths"] = frame(*source, first, eos_id)
    return batch


BATCH_MAKERS = {"bert": bert, "roberta": roberta, "albert": bert, "electra": electra, "bart": bart, "t5": t5, "ul2": t5}
