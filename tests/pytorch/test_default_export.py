"""What PyTorch's default exporter merges and folds must train as the module does."""

import numpy as np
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
