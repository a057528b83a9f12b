import torch

from gender_torch.training.trainers.muon import Muon


def test_float32_products_give_the_update_of_torch():
    gradient, updates = torch.randn(16, 48, generator=torch.Generator().manual_seed(0)), []
    for optimizer_class in (Muon, torch.optim.Muon):
        weight = torch.nn.Parameter(torch.zeros(16, 48))
        weight.grad = gradient.clone()
        optimizer_class([weight], 1.0).step()
        updates.append(weight.detach())
    assert updates[0].abs().mean() > 0.05
    torch.testing.assert_close(*updates, rtol=0, atol=0.01)
