"""The order of the data: complete, fresh each epoch, and a pure function of the sample's number."""

import numpy as np
import pytest
from helpers import documents_in, prepared

from config import Config
from data import Dataset, Mixture, split_over_ranks
from nanospark.common.errors import UserError
from nanospark.common.shuffle import shuffled


@pytest.mark.parametrize("n_items", [1, 2, 3, 16, 17, 1000, 4097])
def test_each_epoch_visits_every_window_once(n_items):
    epochs = shuffled(np.arange(3 * n_items), n_items, seed=5).reshape(3, -1)
    assert (np.sort(epochs) == np.arange(n_items)).all()
    assert [shuffled(np.array([n]), n_items, seed=5)[0] for n in (0, n_items)] == epochs[:2, 0].tolist()
    if n_items >= 1000:
        orders = [np.arange(n_items), *epochs, shuffled(np.arange(n_items), n_items, seed=6)]
        assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.12


def test_a_trillion_windows_need_no_table():
    windows = shuffled(10**13 + np.arange(1000), 10**12, seed=0)
    assert len(set(windows)) == 1000
    assert 0.4e12 < windows.mean() < 0.6e12


def test_an_epoch_of_packed_rows_is_the_file(data_dir):
    data, ids = (
        Dataset(Config(data_dir=str(data_dir), seq_len=16)),
        np.fromfile(data_dir / "train.bin", np.uint16).tolist(),
    )
    expected = [ids[start : start + 17] for start in range(0, len(ids) - 16, 16)]
    assert sorted(data.read(np.arange(len(expected))).tokens.tolist()) == sorted(expected)


def test_unpacked_rows_hold_one_document_each_and_lose_no_token(data_dir):
    data = Dataset(Config(data_dir=str(data_dir), seq_len=32, pack=False))
    expected = [
        ids[start : start + 33] for ids in documents_in(data_dir, "train") for start in range(0, len(ids) - 1, 32)
    ]
    rows = data.read(np.arange(len(expected)))
    assert sorted(tokens[:length].tolist() for tokens, length in zip(*rows, strict=True)) == sorted(expected)


@pytest.mark.parametrize("weights", [[1], [0.7, 0.3], [5, 2, 3], [0.999, 0.001], [1 / 3, 2 / 3]])
def test_a_mixture_holds_its_proportions_at_every_point(weights):
    sources, turns = Mixture(weights).locate(np.arange(3000))
    for source, weight in enumerate(weights):
        mine = sources == source
        assert turns[mine].tolist() == list(range(round(3000 * weight / sum(weights))))
        assert np.abs(np.cumsum(mine) - np.arange(1, 3001) * weight / sum(weights)).max() <= 1


def test_different_tokenizers_do_not_mix(tmp_path, corpus, data_dir):
    with pytest.raises(UserError, match="different tokenizers"):
        Dataset(Config(data_dir={str(data_dir): 1, str(prepared(corpus, tmp_path, vocab_size=300)): 1}, seq_len=8))


@pytest.mark.parametrize(("world_size", "micro_batch_size"), [(1, 3), (2, 2), (3, 1), (8, 1)])
def test_ranks_share_a_batch_exactly(world_size, micro_batch_size):
    parts = np.stack([split_over_ranks(np.arange(7), rank, world_size, micro_batch_size) for rank in range(world_size)])
    assert sorted(parts[parts >= 0]) == list(range(7))


def test_shifted_windows_are_full_rows_of_the_text_cut_at_new_places(data_dir):
    data = Dataset(Config(data_dir=str(data_dir), seq_len=16, shift_windows=True))
    ids, count = np.fromfile(data_dir / "train.bin", np.uint16), data.train[0].count
    for epoch, offset in enumerate([0, 9, 3]):  # 16 x the fractional part of epoch x 1.618
        rows = data.read(epoch * count + np.arange(count))
        starts = np.minimum(16 * np.arange(count) + offset, len(ids) - 17)
        assert sorted(rows.tokens.tolist()) == sorted(ids[start : start + 17].tolist() for start in starts)
