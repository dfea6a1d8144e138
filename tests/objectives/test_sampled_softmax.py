import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, column, rows, train_tiny

from model import IGNORE, Llama, ModelConfig
from nanospark.objectives.sampled_softmax import Candidates, SampledLlama

COUNTS = 10_000 // torch.arange(1, 65)  # Zipf's law


def model_with(n_candidates):
    torch.manual_seed(0)
    config = ModelConfig(vocab_size=64, dim=16, n_layers=1, n_heads=2, ffn_dim=16, tie_embeddings=False)
    return SampledLlama(config), Candidates(COUNTS, n_candidates)


def test_tokens_are_drawn_as_often_as_their_weights_assume():
    candidates, drawn = Candidates(COUNTS, 16), torch.zeros(64)
    for seed in range(2000):
        drawn[candidates.draw(seed)["candidates"]] += 1
    assert drawn.sum() == 16 * 2000
    torch.testing.assert_close(drawn / 2000, (-candidates.draw(0)["log_weights"]).exp(), atol=0.04, rtol=0)


@pytest.mark.parametrize("is_compiling", [False, True])
def test_the_loss_and_its_gradients_equal_a_masked_full_softmax_and_follow_a_forks_logits(monkeypatch, is_compiling):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)  # each has its own lines
    logits = Llama.logits
    monkeypatch.setattr(Llama, "logits", lambda *arguments: 0.1 * torch.tanh(logits(*arguments) / 0.1))
    (model, candidates), (inputs, targets) = model_with(16), torch.randint(64, (2, 3, 20))
    targets[0, :5], ids = IGNORE, (drawn := candidates.draw(0))["candidates"]
    own = F.one_hot(targets.clamp(min=0), 64).bool()
    takes_part = own | torch.isin(torch.arange(64), ids[:-1])
    takes_part[..., ids[-1]] |= torch.isin(targets, ids)  # otherwise the target has its place
    masked = (model.eval()(inputs) + drawn["log_weights"]).masked_fill(~takes_part, -torch.inf)
    losses = model.train()(inputs, targets, **drawn)["loss"], F.cross_entropy(masked.mT, targets, reduction="sum")
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


def test_it_learns_the_true_probabilities():
    (model, candidates), truth = (
        model_with(16),
        COUNTS.flip(0).sqrt() + COUNTS / 50.0,
    )  # unlike the counts that it samples by
    truth, hidden = truth / truth.sum(), torch.ones(256, 16) / 4
    model.hidden_states = lambda inputs, routing: hidden[None]
    optimizer = torch.optim.SGD([model.lm_head.weight], lr=1.0)
    for step in range(1500):
        optimizer.param_groups[0]["lr"] = 3 * (1 - step / 1500)
        (model(None, truth.multinomial(256, replacement=True), **candidates.draw(step))["loss"] / 256).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert F.kl_div(model.eval().logits(hidden[0]).log_softmax(0), truth, reduction="sum") < 0.02


def test_a_run_says_so_validates_on_the_full_softmax_and_does_not_depend_on_micro_batches(tmp_path, data_dir):
    sampled = train_tiny(data_dir, tmp_path / "sampled", sampled_softmax=64, lr=0)
    full = train_tiny(data_dir, tmp_path / "full", lr=0)
    assert column(sampled, "val_loss") == column(full, "val_loss")
    assert column(sampled) != column(full)
    assert {row["sampled_softmax"] for row in rows(sampled)} == {64}
    whole, split = (train_tiny(data_dir, tmp_path / f"{n}", sampled_softmax=64, micro_batch_size=n) for n in (4, 1))
    assert_same_run(whole, split, 1e-4)


@pytest.mark.parametrize(
    "key", [{"sampled_softmax": 64}, {"dropout": 0.2}, {"input_noise": 0.2}, {"shift_windows": True}]
)
def test_the_keys_of_a_plan_act_and_resume_exactly(tmp_path, data_dir, key):
    settings = dict(batch_size=64, max_steps=8)  # more than one epoch
    for stop in (5, None):
        train_tiny(data_dir, tmp_path / "parts", stop_at_step=stop, **settings, **key)
    assert_same_run(tmp_path / "parts", train_tiny(data_dir, tmp_path / "whole", **settings, **key))
    assert column(tmp_path / "whole") != column(train_tiny(data_dir, tmp_path / "without", **settings))
