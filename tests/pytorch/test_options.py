"""The options of optimizers and losses against PyTorch's."""

import numpy as np
import pytest
import torch

import onnxgrad as og

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.6)}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "eps": 0.1, "weight_decay": 0.3}),
]
LOSSES = [
    {},
    {"ignore_index": 2, "label_smoothing": 0.2},
    {"weight": [1.0, 2.0, 0.5, 3.0], "label_smoothing": 0.1},
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
@pytest.mark.parametrize("loss_options", LOSSES)
def test_five_steps(name, options, loss_options, tmp_path):
    torch.manual_seed(0)
    module, x, labels = torch.nn.Linear(3, 4), torch.randn(9, 3), torch.arange(9) % 4
    torch.onnx.export(module, (x,), tmp_path / "m.onnx", dynamo=False, input_names=["x"])
    loaded = og.load(tmp_path / "m.onnx")
    loss = og.CrossEntropy(**loss_options)
    trainer = og.Trainer(loaded, loss=loss, optimizer=getattr(og, name)(**options))
    optimizer = getattr(torch.optim, name)(module.parameters(), **options)
    as_tensors = {k: torch.tensor(v) if k == "weight" else v for k, v in loss_options.items()}
    for _ in range(5):
        optimizer.zero_grad()
        expected = torch.nn.functional.cross_entropy(module(x), labels, **as_tensors)
        expected.backward()
        optimizer.step()
        # PyTorch's tensors go in as they are, through DLPack.
        assert trainer.step({"x": x, "labels": labels}) == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(loaded.parameters["weight"], module.weight.detach(), atol=1e-5)
