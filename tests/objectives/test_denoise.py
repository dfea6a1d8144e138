"""Properties of the corruptions. Every token of a row is distinct, so any mix-up shows."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from config import Config
from nanospark.objectives.denoise.batches import n_targets
from nanospark.objectives.denoise.corruptions import (
    SampleRNG,
    choose_groups,
    choose_spans,
    choose_suffix,
    choose_tokens,
    cut_long_words,
    infill,
    is_real,
    mask_80_10_10,
    ngram_starts,
    permute_sentences,
    run_starts,
    swap_segments,
    with_sentinels,
)
from nanospark.objectives.denoise.vocabulary import UL2_MIXTURE

ALL = np.ones((2000, 512), dtype=bool)
RNG = SampleRNG(0, np.arange(len(ALL)))
SENTINELS = np.arange(1000, 1100)
DENSITIES = [0.001, 0.15, 0.5, 0.9, 1.0]


def short_rows(seed):
    """Lengths 0 to 64, several of each, with a special token here and there."""
    chance, lengths = np.random.default_rng(seed), np.arange(65).repeat(4)
    real = is_real(lengths, 64)
    return np.arange(1, 65) * real, lengths, real & (chance.random(real.shape) > 0.1 * (seed % 2)), chance


def trimmed(rows, lengths):
    return [row[:length].tolist() for row, length in zip(rows, lengths, strict=True)]


def test_tokens_are_chosen_evenly_at_the_rate_and_split_80_10_10():
    chosen = choose_tokens(ALL, 0.15, RNG)
    assert chosen.mean() == pytest.approx(0.15, abs=2e-4)
    assert set(chosen.sum(axis=1)) == {76, 77}
    assert chosen.mean(axis=0).std() < 1.2 * (0.15 * 0.85 / len(ALL)) ** 0.5
    shown = mask_80_10_10(np.full((2000, 77), 5), 0, np.arange(10, 20), RNG)
    assert np.bincount(shown.ravel())[[0, 5, *range(10, 20)]] / shown.size == pytest.approx(
        [0.8, 0.1] + [0.01] * 10, abs=3e-3
    )


def test_whole_words_are_masked_at_the_rate():
    starts = np.random.default_rng(0).random(ALL.shape) < 0.6
    chosen = choose_groups(ALL, starts, 0.15, RNG)
    assert chosen.mean() == pytest.approx(0.15, abs=1e-3)
    assert (chosen[:, 1:] == chosen[:, :-1])[~starts[:, 1:]].all()


def test_ngrams_have_albert_s_lengths():
    starts = ngram_starts(ALL, 3, RNG)
    chosen = choose_groups(ALL, starts, 0.15, RNG)
    sizes = np.bincount((starts & chosen).cumsum()[chosen.ravel()])[1:]
    assert np.bincount(sizes)[1:] / len(sizes) == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.015)


def test_text_without_spaces_is_still_masked():
    assert choose_groups(ALL, cut_long_words(~ALL), 0.15, RNG).mean() == pytest.approx(0.15, abs=1e-3)


@pytest.mark.parametrize(("mean_span", "rate"), [recipe[1:] for recipe in UL2_MIXTURE[:-1]])
def test_spans_have_the_rate_and_the_mean_length_and_fit_the_target(mean_span, rate):
    free = ALL[:, :510]
    chosen = choose_spans(free, rate, mean_span, RNG)
    assert chosen.mean() == pytest.approx(rate, abs=1e-3)
    assert chosen.sum() / run_starts(chosen).sum() == pytest.approx(mean_span, rel=0.02)
    assert chosen[:, :255].mean() == pytest.approx(chosen[:, 255:].mean(), rel=0.1)
    assert (chosen.sum(axis=1) + run_starts(chosen).sum(axis=1)).max() < n_targets(replace(Config(), objective="ul2"))


@pytest.mark.parametrize(("rate", "seed"), list(itertools.product(DENSITIES, [0, 1])))
def test_input_and_target_rebuild_the_text(rate, seed):
    tokens, lengths, free, _ = short_rows(seed)
    rng = SampleRNG(seed, np.arange(len(tokens)))
    choices = [choose_suffix(free, rate, rng), *(choose_spans(free, rate, span, rng) for span in (1, 3, 64))]
    for chosen, (n_sentinels, width) in itertools.product(choices, [(100, 128), (2, 128), (100, 6)]):
        assert not (chosen & ~free).any()
        assert (chosen.any(axis=1) == free.any(axis=1)).all()
        source, target = with_sentinels(tokens, lengths, chosen, SENTINELS[:n_sentinels], width)
        for text, given, wanted in zip(trimmed(tokens, lengths), trimmed(*source), trimmed(*target), strict=True):
            spans, span = {}, None
            for token in wanted:
                span = spans.setdefault(token, []) if token >= 1000 else span
                span += [token] * (token < 1000)
            assert [part for token in given for part in spans.get(token, [token])] == text
            assert list(spans) == SENTINELS[: len(spans)].tolist()
            assert all(spans.values())


@pytest.mark.parametrize(("rate", "seed"), list(itertools.product(DENSITIES, [0, 1])))
def test_masks_take_only_free_tokens_and_stay_in_their_budget(rate, seed):
    _, _, free, chance = short_rows(seed)
    rng, starts = SampleRNG(seed, np.arange(len(free))), chance.random(free.shape) < 0.7
    for chosen in (choose_tokens(free, rate, rng), choose_groups(free, ngram_starts(starts, 3, rng), rate, rng)):
        assert not (chosen & ~free).any()
        assert (chosen.sum(axis=1) <= np.ceil(rate * free.sum(axis=1))).all()
    assert (choose_tokens(free, rate, rng).any(axis=1) == free.any(axis=1)).all()


@pytest.mark.parametrize(("rate", "seed"), list(itertools.product(DENSITIES, [0, 1])))
def test_infilling_puts_one_mask_in_each_gap_and_keeps_special_tokens(rate, seed):
    tokens, lengths, free, _ = short_rows(seed)
    for mean_span in (1, 3):
        holed = infill(tokens, lengths, free, rate, mean_span, -1, SampleRNG(seed, np.arange(len(tokens))))
        for row, length, allowed in zip(trimmed(*holed), lengths, free, strict=True):
            kept = [token for token in row if token > 0]
            assert all(allowed[token - 1] for token in set(range(1, length + 1)) - set(kept))
            assert kept == sorted(kept)
            for before, after in itertools.pairwise([0, *row, length + 1]):
                assert (before, after) != (-1, -1)
                assert -1 in (before, after) or after == before + 1


def test_infilled_spans_are_poisson():
    tokens = np.broadcast_to(np.arange(1, 513), ALL.shape)
    holed = infill(tokens, np.full(len(ALL), 512), ALL, 0.3, 3, -1, RNG)
    rows = [np.array([0, *row, 513]) for row in trimmed(*holed)]
    spans = [(row[2:] - row[:-2] - 1)[row[1:-1] == -1] for row in rows]
    assert sum(map(sum, spans)) / ALL.size == pytest.approx(0.3, abs=1e-3)
    sizes = np.concatenate([row[:-1] for row in spans])  # a row's last span is cut to what is left of the 30%
    poisson = np.bincount(np.random.default_rng(0).poisson(3, 10**6))[:8] / 10**6
    assert np.bincount(sizes)[:8] / len(sizes) == pytest.approx(poisson, abs=0.006)


@pytest.mark.parametrize("density", [0, 0.03, 0.3])
def test_sentences_move_whole_and_only_the_label_tells_the_order(density):
    tokens, lengths, _, chance = short_rows(0)
    marks, rng = chance.random((len(tokens), 65)) < density, SampleRNG(0, np.arange(len(tokens)))
    *paired, swapped, may_swap = swap_segments(tokens, lengths, marks, -1, rng)
    shuffled = trimmed(permute_sentences(tokens, lengths, marks, rng), lengths)
    assert not swapped[~may_swap].any()
    assert may_swap[lengths > 1].mean() > (0.3 if density else 0.999)
    assert 0.4 < swapped[may_swap].mean() < 0.6
    assert sum(row != sorted(row) for row in shuffled) > 100
    for pair, permuted, length, row_marks, label in zip(
        trimmed(*paired), shuffled, lengths, marks, swapped, strict=True
    ):
        text, cuts = list(range(1, length + 1)), set(np.flatnonzero(row_marks[: length + 1]))
        words = [token for token in pair if token != -1]
        assert sorted(words) == sorted(permuted) == text
        assert (words != text) == label
        assert length < 2 or 0 < pair.index(-1) < length
        if not cuts - {0, length}:
            cuts = {cut for cut in range(length + 1) if length <= 3 * cut <= 2 * length}
        for row in (words, permuted):
            assert all(b == a + 1 or b - 1 in cuts | {0} for a, b in itertools.pairwise(row))


@pytest.mark.parametrize("sentence_tokens", [8, 25, 60])
def test_a_missing_full_stop_never_gives_the_order_away(sentence_tokens):
    marks = np.random.default_rng(0).random((len(ALL), 65)) < 1 / sentence_tokens
    marks[:, [0, -1]] = False  # windows that begin and end inside a sentence
    stops = marks[:, 1:].astype(int)
    paired, _, swapped, may_swap = swap_segments(stops, np.full(len(ALL), 64), marks, -1, RNG)
    ends_in_stop = paired[:, :-1][paired[:, 1:] == -1]
    assert (ends_in_stop != swapped)[may_swap].mean() == pytest.approx(0.5, abs=0.05)


def test_a_row_depends_on_its_seed_and_index_alone():
    free = ALL[:8, :64]
    for choose in (lambda d, f: choose_tokens(f, 0.3, d), lambda d, f: choose_spans(f, 0.3, 3, d)):
        together = choose(SampleRNG(1, np.arange(8)), free)
        assert (choose(SampleRNG(1, np.array([5])), free[:1]) == together[5]).all()
        assert len({row.tobytes() for row in [*together, *choose(SampleRNG(2, np.arange(8)), free)]}) == 16
