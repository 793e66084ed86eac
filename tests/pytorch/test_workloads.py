"""The seven workloads against PyTorch: the loss, every gradient, and ten AdamW steps.

The truth is PyTorch in float64, and we may be off by a small tolerance or by a few times what
PyTorch in float32 is, whichever is more. One activation that rounds to the other side of a kink
moves all earlier gradients by a thousandth, so for those PyTorch takes the sides that we took.
"""

import copy

import numpy as np
import onnx
import pytest
import torch
import workloads
from support import exported_workload

import onnxgrad as og

LR = 1e-4


def loss_of(model, x, labels):
    return torch.nn.functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())


def in_precision(work, dtype):
    model = copy.deepcopy(work.model).train().to(dtype)
    return model, work.x.to(dtype) if work.x.is_floating_point() else work.x


def inputs_of_kinks(path, batch):
    nodes = onnx.load(path).graph.node
    names = [node.input[0] for node in nodes if node.op_type in ("Relu", "Clip", "MaxPool")]
    found = og.load(path).run(batch, outputs=names)
    return [torch.from_numpy(found[name]) for name in names]


def take_our_sides(model, our_inputs):
    def replace(module, inputs, _):
        x, ours = inputs[0], next(our_inputs)
        assert (x - ours).abs().max() <= 1e-3 * x.abs().max()
        if isinstance(module, torch.nn.MaxPool2d):
            window = module.kernel_size, module.stride, module.padding
            places = torch.nn.functional.max_pool2d(ours, *window, return_indices=True)[1]
            return x.flatten(2).gather(2, places.flatten(2)).view_as(places)
        top = getattr(module, "max_val", np.inf)
        # Right on a bound, Clip passes the gradient, as torch.clamp does, and Relu does not.
        passes = ours > 0 if top == np.inf else (ours >= 0) & (ours <= top)
        return torch.where(passes, x, x.detach().clamp(0, top))

    for module in model.modules():
        if isinstance(module, torch.nn.ReLU | torch.nn.ReLU6 | torch.nn.MaxPool2d):
            module.inplace = False
            module.register_forward_hook(replace)


def reference_gradients(work, dtype, our_inputs):
    model, x = in_precision(work, dtype)
    take_our_sides(model, iter(our_inputs))
    loss_of(model, x, work.labels).backward()
    return {name: p.grad.numpy() for name, p in model.named_parameters()}


def reference_losses(work, dtype):
    model, x = in_precision(work, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        loss = loss_of(model, x, work.labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


@pytest.fixture(scope="module", params=workloads.WORKLOADS)
def exported(request):
    return workloads.load(request.param), *exported_workload(request.param)


def test_gradients(exported):
    work, path, batch = exported
    ours = og.Trainer(og.load(path), loss="cross_entropy").gradients(batch)
    our_inputs = inputs_of_kinks(path, batch)
    exact = reference_gradients(work, torch.float64, our_inputs)
    single = reference_gradients(work, torch.float32, our_inputs)
    if "model.lm_head.weight" in ours:  # The file may use either name of a tied weight.
        ours["model.transformer.wte.weight"] = ours.pop("model.lm_head.weight")
    assert set(ours) == set(exact)
    # Some gradients are zero in theory, and so only rounding noise in practice.
    noise = 1e-7 * max(np.linalg.norm(g) for g in exact.values())
    for name, truth in exact.items():
        allowed = max(1e-4 * np.linalg.norm(truth), 4 * np.linalg.norm(single[name] - truth), noise)
        assert np.linalg.norm(ours[name] - truth) <= allowed, name


def test_ten_steps(exported):
    work, path, batch = exported
    trainer = og.Trainer(og.load(path), loss="cross_entropy", optimizer=og.AdamW(lr=LR))
    ours = np.array([trainer.step(batch) for _ in range(10)])
    exact = reference_losses(work, torch.float64)
    single = reference_losses(work, torch.float32)
    assert ours[0] == pytest.approx(exact[0], rel=1e-5)
    assert np.abs(ours - exact).max() <= max(1e-4 * exact[0], 4 * np.abs(single - exact).max())


# A fresh, deep ReLU network is chaotic: rounding flips activations, and with them the signs of
# many of Adam's first steps. These still must make the given fraction of float32's progress.
CHAOTIC = {("mobilenet_v2", "bf16"): 0.65, ("mobilenet_v2", "fp8"): 0.25, ("resnet18", "fp8"): 0.6}


def three_losses(path, batch, precision):
    trainer = og.Trainer(og.load(path), optimizer=og.AdamW(lr=LR), precision=precision)
    losses = np.array([trainer.step(batch) for _ in range(3)])
    assert trainer.skipped_steps == 0
    return losses


def test_narrow_steps_lower_the_loss_as_float32_does(exported):
    _, path, batch = exported
    exact = three_losses(path, batch, "fp32")
    assert (np.diff(exact) < 0).all()
    for precision, tolerance in {"fp16": 0.02, "bf16": 0.05, "fp8": 0.15}.items():
        found = three_losses(path, batch, precision)
        assert found[0] == pytest.approx(exact[0], rel=0.005), precision
        progress = (found[0] - found[1:]) / (exact[0] - exact[1:])
        assert progress.min() >= CHAOTIC.get((path.stem, precision), 1 - tolerance), precision
        assert progress.max() <= 1 + tolerance, precision
