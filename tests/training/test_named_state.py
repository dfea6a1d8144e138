"""What a fork adds to train.py's `state` is saved and resumed."""

import json

import pytest
import torch
from helpers import assert_same_run, column, fork_with, run, tiny_flags, train_tiny, worked_fork

from nanospark.common.errors import UserError
from nanospark.training.named_state import check_storable, load_state, save_state


def test_the_manuals_average_of_the_weights_resumes_exactly(tmp_path, data_dir):
    script = fork_with(worked_fork("An average of the weights"), tmp_path / "fork") / "train.py"
    run(script, *tiny_flags(data_dir, tmp_path / "whole"))
    for stop in (5, None):
        run(script, *tiny_flags(data_dir, tmp_path / "parts", stop_at_step=stop))
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    stock = train_tiny(data_dir, tmp_path / "stock")
    assert column(stock) == column(tmp_path / "whole")
    assert column(stock, "val_loss") < column(tmp_path / "whole", "val_loss")  # the average lags

    run(script, *tiny_flags(data_dir, tmp_path / "sharded", fsdp=True, stop_at_step=5), ranks=2)
    run(script, *tiny_flags(data_dir, tmp_path / "sharded"))
    assert_same_run(tmp_path / "whole", tmp_path / "sharded", 1e-4)


def test_modules_with_tied_weights_and_dicts_with_numbers_come_back(tmp_path, capsys):
    def state(seed):
        torch.manual_seed(seed)
        tied = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        tied[1].weight = tied[0].weight
        return {"teacher": tied, "counter": {"n": seed, "sum": torch.rand(3)}}

    saved, loaded = state(1), state(2) | {"added_later": {"x": torch.ones(1)}}
    load_state(loaded, tmp_path, json.loads(json.dumps(save_state(saved, tmp_path, is_sharded=False))))
    torch.testing.assert_close(loaded["teacher"].state_dict(), saved["teacher"].state_dict())
    torch.testing.assert_close(loaded["counter"], saved["counter"])
    assert "has no added_later" in capsys.readouterr().err


def test_an_entry_that_cannot_be_stored_is_refused():
    with pytest.raises(UserError, match=r"can't store state\['second'\]\['state'\]"):
        check_storable({"second": torch.optim.SGD([torch.zeros(1)])})
    with pytest.raises(UserError, match="another name"):
        check_storable({"progress": {}})
