import torch

from gender_torch.ica import Infomax, infomax


def test_replayed_cycles_take_the_same_ica_steps(monkeypatch):
    x, calls = torch.randn(500, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) ** 3, []

    def run_steps():
        model = Infomax(4).double().start(x)
        model.run_gradient_steps(x, range(13, 67), 80, 100, 0.03, torch.Generator().manual_seed(0))
        return model.state_dict()

    expected = run_steps()
    monkeypatch.setattr(infomax, "can_replay", lambda device: True)
    monkeypatch.setattr(
        infomax, "replay_cuda_graph", lambda a, b, times, _: calls.extend((a(), b()) for _ in range(times))
    )
    torch.testing.assert_close(run_steps(), expected)
    assert len(calls) == 5
