"""What PyTorch's default exporter merges and folds must train as the module does."""

import numpy as np
import pytest
import torch
from torch import nn

import onnxgrad as og


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.shared = (nn.LayerNorm(8) for _ in range(3))
        self.groups = nn.GroupNorm(2, 4)
        self.rnn = nn.GRU(8, 8, batch_first=True)

    def forward(self, x):
        x = self.shared(self.second(self.shared(self.first(x)).tanh()).sin())
        return self.rnn(self.groups(x))[0]


def test_it_has_the_modules_parameters_and_no_others(tmp_path):
    torch.manual_seed(0)
    network, x = Network().eval(), torch.randn(3, 4, 8)
    torch.onnx.export(network, (x,), tmp_path / "net.onnx", input_names=["x"], verbose=False)
    loaded = og.load(tmp_path / "net.onnx")
    assert sum(w.size for w in loaded.parameters.values()) == sum(
        p.numel() for p in network.parameters()
    )
    labels = torch.randn(3, 4, 8)
    found = og.Trainer(loaded, loss="mse").gradients({"x": x, "labels": labels})
    nn.functional.mse_loss(network(x), labels).backward()
    for name, parameter in network.named_parameters():
        if name.startswith(("first", "second", "shared")):
            np.testing.assert_allclose(found[name], parameter.grad, atol=1e-6)


class WithConstants(nn.Module):
    """Its ones and zeros are equal to those of its new norms, so the exporter merges them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("projection", torch.randn(8, 8))
        self.register_buffer("table", torch.randn(4, 8), persistent=False)
        self.gain = nn.Parameter(torch.zeros(8))
        self.norm, self.batch_norm = nn.LayerNorm(8), nn.BatchNorm1d(4)
        self.bare = nn.ModuleList(nn.LayerNorm((4, 8), elementwise_affine=False) for _ in range(2))
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        x = self.bare[0](self.linear(x) @ self.projection + self.table).tanh()
        slopes = 2.0 ** -torch.arange(1, 9)
        x = self.bare[1](x * slopes + torch.arange(4.0)[:, None]).sin() * torch.full((3, 4, 1), 2.0)
        return self.batch_norm(self.norm(x * (2 + self.gain)))


def test_buffers_and_folded_constants_are_not_trained(tmp_path):
    torch.manual_seed(0)
    network, x = WithConstants().eval(), torch.randn(3, 4, 8)
    torch.onnx.export(network, (x,), tmp_path / "net.onnx", input_names=["x"], verbose=False)
    loaded = og.load(tmp_path / "net.onnx")
    sizes = sorted(p.numel() for p in network.parameters())
    assert sorted(w.size for w in loaded.parameters.values()) == sizes

    batch = {"x": x, "labels": torch.randn(3, 4, 8)}
    assert len(og.Trainer(loaded, loss="mse", frozen=["table"]).gradients(batch)) == len(sizes)
    assert list(og.Trainer(loaded, loss="mse", trainable=["table"]).gradients(batch)) == ["table"]

    loaded.save(tmp_path / "again.onnx")
    assert list(og.load(tmp_path / "again.onnx").parameters) == list(loaded.parameters)


def test_a_folded_parameter_that_was_merged_with_a_constant_still_trains(tmp_path):
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(8))

        def forward(self, x):
            return x.sin() * (1 + self.weight)

    class Merged(nn.Sequential):
        def forward(self, x):
            return super().forward((x - self.mean) / self.deviation)

    bare = nn.LayerNorm(8, elementwise_affine=False)
    network = Merged(bare, nn.Linear(8, 8), Gain(), Gain(), nn.GroupNorm(2, 4)).eval()
    network.register_buffer("mean", torch.zeros(4, 1))
    network.register_buffer("deviation", torch.ones(4, 1))
    torch.onnx.export(network, (torch.randn(3, 4, 8),), tmp_path / "net.onnx", verbose=False)
    sizes = sorted(w.size for w in og.load(tmp_path / "net.onnx").parameters.values())
    assert sizes == sorted(p.numel() for p in network.parameters())


def test_the_older_exporters_constants_in_a_weights_place_are_not_trained(tmp_path):
    class Positions(nn.Sequential):
        table, coordinates = torch.randn(5, 8), torch.randn(3, 8)

        def forward(self, x):
            return self.table[x] + super().forward(self.coordinates)

    network = Positions(*(nn.Linear(8, 8) for _ in range(3)))
    x, path = torch.tensor([0, 4, 2]), tmp_path / "net.onnx"
    torch.onnx.export(network, (x,), path, dynamo=False, do_constant_folding=False)
    assert set(og.load(path).parameters) == set(dict(network.named_parameters()))


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_module_that_the_exporter_took_for_constants_still_trains(dynamo, tmp_path):
    layers = [nn.Linear(8, 8).requires_grad_(False) for _ in range(2)]

    class Wrapper(nn.Module):
        def forward(self, x):
            return layers[1](layers[0](x).tanh())

    path = tmp_path / "net.onnx"
    torch.onnx.export(Wrapper().eval(), (torch.randn(3, 8),), path, dynamo=dynamo, verbose=False)
    loaded = og.load(path)
    assert sorted(w.size for w in loaded.parameters.values()) == [8, 8, 64, 64]
    loaded.replace_head(5)
    assert sorted(w.size for w in og.load(loaded.to_bytes()).parameters.values()) == [5, 8, 40, 64]


def exported_by_default(network, x, folder):
    torch.onnx.export(network.eval(), (x,), folder / "net.onnx", input_names=["x"], verbose=False)
    return og.load(folder / "net.onnx")


def test_a_declared_parameter_is_trained_whatever_its_values(tmp_path):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            angles = torch.arange(32)[:, None] * 1e4 ** -(torch.arange(0, 16, 2) / 16)
            self.positions = nn.Parameter(torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
            self.first = nn.Linear(4, 16)

        def forward(self, x):
            return (self.first(x) + self.positions).tanh()

    trainer = og.Trainer(exported_by_default(Positions(), torch.randn(2, 32, 4), tmp_path))
    assert "positions" in trainer.trainable
    before = trainer.model.state["positions"]
    trainer.step({"x": torch.randn(2, 32, 4), "labels": torch.randn(2, 32, 16)})
    assert (trainer.model.state["positions"] != before).any()


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_embedding_is_one_weight_just_where_pytorch_had_one(is_shared, tmp_path):
    network = nn.Sequential(nn.Embedding(20, 4), nn.Tanh(), nn.Linear(4, 20, bias=False))
    network[2].weight = (
        network[0].weight if is_shared else nn.Parameter(network[0].weight.clone() + 0)
    )
    trainer = og.Trainer(exported_by_default(network, torch.arange(6).reshape(2, 3), tmp_path))
    assert len(trainer.trainable) == len(list(network.parameters()))


@pytest.mark.parametrize(
    "pool",
    [
        lambda h: h.std(2),
        lambda h: h.norm(dim=2),
        lambda h: h.norm(3, dim=2),
        lambda h: torch.dist(h[1], torch.zeros(4, 7)) + h[..., 0],
        lambda h: torch.fft.rfft(h).abs().mean(2),
    ],
)
def test_gradients_over_a_silent_sample(pool, tmp_path):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(2, 4, 3, bias=False)

        def forward(self, x):
            return pool(self.conv(x).tanh())

    torch.manual_seed(0)
    network, x, labels = Pooled(), torch.randn(4, 2, 9), torch.arange(4)
    x[1] = 0
    found = og.Trainer(exported_by_default(network, x, tmp_path)).gradients(
        {"x": x, "labels": labels}
    )
    nn.functional.cross_entropy(network(x), labels).backward()
    np.testing.assert_allclose(
        found["conv.weight"], network.conv.weight.grad, atol=1e-5, equal_nan=False
    )


def test_a_straight_through_estimator_and_a_padding_index(tmp_path):
    class Rounding(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(6, 4, padding_idx=0)

        def forward(self, x):
            h = 3 * self.table(x)
            return (h + (h.round() - h).detach()).mean(1)

    network, x, labels = Rounding(), torch.arange(6).reshape(2, 3), torch.arange(2)
    found = og.Trainer(exported_by_default(network, x, tmp_path)).gradients(
        {"x": x, "labels": labels}
    )
    nn.functional.cross_entropy(network(x), labels).backward()
    np.testing.assert_allclose(found["table.weight"], network.table.weight.grad, atol=1e-6)


def test_a_scalar_parameter_is_trained(tmp_path):
    class Tempered(nn.Linear):
        def __init__(self):
            super().__init__(6, 3)
            self.temperature = nn.Parameter(torch.tensor(2.5))

        def forward(self, x):
            return super().forward(x).tanh() * self.temperature + 0.5

    torch.onnx.export(Tempered().eval(), (torch.zeros(2, 6),), tmp_path / "net.onnx", verbose=False)
    assert set(og.load(tmp_path / "net.onnx").parameters) == {"weight", "bias", "temperature"}
