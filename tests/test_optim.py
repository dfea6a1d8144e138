import copy

import pytest
import torch
from torch import nn
from transformers import get_cosine_schedule_with_warmup

from config import Config
from optim import Optimizer, lr_factor, orthogonalize


def toy_model():
    torch.manual_seed(0)
    layers = [nn.Linear(*sizes, bias=False) for sizes in ((16, 48), (16, 48), (48, 16), (16, 16))]
    return nn.ModuleDict(
        {
            "layers": nn.ModuleList(layers),
            "embed_tokens": nn.Embedding(9, 16),
            "norm": nn.RMSNorm(16),
        }
    )


def give_gradients(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=generator)


def at_peak_lr(optimizer):
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"]
    return optimizer


def test_cosine_schedule_equals_transformers():
    theirs = get_cosine_schedule_with_warmup(torch.optim.SGD(toy_model().parameters()), 7, 50).lr_lambdas[0]
    cfg = Config(warmup_steps=7, max_steps=50)
    assert [lr_factor(step / 50, cfg) for step in range(50)] == pytest.approx([theirs(step) for step in range(50)])


def test_wsd_schedule_follows_max_steps():
    cfg = Config(schedule="wsd", warmup_fraction=0.2, cooldown_fraction=0.4, max_steps=10)
    assert [lr_factor(step / 10, cfg) for step in range(10)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("shape", [(3, 16, 48), (2, 48, 16)])
def test_orthogonalize_is_close_to_the_polar_factor(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize(matrices, torch.float32) - left @ right, ord=2).max() < 0.35


def test_muon_follows_torchs_own():
    ours, theirs, start = toy_model(), toy_model(), toy_model()
    optimizer = at_peak_lr(Optimizer(ours, Config(optimizer="muon", muon_weight_decay=0.1), dim=16))
    oracle = torch.optim.Muon(theirs["layers"].parameters(), lr=0.02, weight_decay=0.1)
    for step in range(4):
        give_gradients(ours, step)
        give_gradients(theirs, step)
        optimizer.step()
        oracle.step()
    for mine, expected, first in zip(*(model["layers"].parameters() for model in (ours, theirs, start)), strict=True):
        assert (mine - expected).norm() < 0.04 * (expected - first).norm()  # torch's runs in bf16


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_an_overflow_changes_nothing_but_the_loss_scale(kind):
    model, scaler = toy_model(), torch.amp.GradScaler("cpu")
    optimizer = at_peak_lr(Optimizer(model, Config(optimizer=kind, muon_weight_decay=0.1), dim=16))
    for overflow in (False, True):
        before = copy.deepcopy(model.state_dict() | optimizer.state_dict())
        scaler.scale(torch.ones(()))
        give_gradients(model, 0)
        model["layers"][0].weight.grad[0, 0] = torch.inf if overflow else 1
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        after = model.state_dict() | optimizer.state_dict()
        assert all(torch.equal(before[name], after[name]) == overflow for name in before if not name.endswith(".step"))
    assert scaler.get_scale() == 2**15
