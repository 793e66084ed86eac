"""Optimizers, schedules and losses against PyTorch's, over 20 steps."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.optim import lr_scheduler

import onnxgrad as og

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
LABELS = torch.arange(9) % 4


@pytest.fixture
def follow(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(9, 3)

    def check(make_optimizer, *, their_loss=None, labels=LABELS, bias=True, atol=2e-5, **ours):
        layers = torch.nn.Linear(3, 6, bias), torch.nn.Tanh(), torch.nn.Linear(6, 4, bias)
        module = torch.nn.Sequential(*layers)
        path = tmp_path / "m.onnx"
        torch.onnx.export(
            module, (x,), path, dynamo=False, input_names=["x"], do_constant_folding=False
        )
        trainer = og.Trainer(og.load(path), **ours)
        made = make_optimizer(module)
        optimizer = getattr(made, "optimizer", made)
        for _ in range(20):
            assert trainer.lr == pytest.approx(optimizer.param_groups[0]["lr"], abs=1e-9)
            optimizer.zero_grad()
            expected = (their_loss or functional.cross_entropy)(module(x), labels)
            expected.backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), ours.get("clip_norm", 1e9))
            optimizer.step()
            if made is not optimizer:
                made.step()
            # PyTorch's tensors go in as they are, through DLPack.
            assert trainer.step({"x": x, "labels": labels}) == pytest.approx(
                expected.item(), 5 * atol, atol
            )
        for name, parameter in module.named_parameters():
            np.testing.assert_allclose(
                trainer.model.parameters[name], parameter.detach(), 1e-5, atol
            )

    return check


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta")),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adam", {"lr": 0.1, "weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.6)}),
        ("AdamW", {"lr": 0.1, "eps": 0.1, "weight_decay": 0.3}),
        (
            "RMSprop",
            {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1, "eps": 0.01},
        ),
        (
            "Adagrad",
            {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.3, "weight_decay": 0.1},
        ),
        ("Adadelta", {"lr": 0.5, "rho": 0.5, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    ],
)
def test_optimizer(follow, name, options):
    follow(
        lambda m: getattr(torch.optim, name)(m.parameters(), **options),
        optimizer=getattr(og, name)(**options),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "nesterov": False,
            "momentum": 0.5,
            "adjust_lr_fn": "match_rms_adamw",
            "weight_decay": 2.0,
        },
        {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.0)},
    ],
)
def test_muon(follow, options):
    # Its iteration is in bfloat16, so each step of about 1e-3 is good to a few percent.
    follow(
        lambda m: torch.optim.Muon(m.parameters(), **options),
        bias=False,
        atol=3e-4,
        optimizer=og.Muon(**options),
    )


def warmed(optimizer, later):
    warm = lr_scheduler.LinearLR(optimizer, 1e-12, total_iters=4)
    return lr_scheduler.SequentialLR(optimizer, [warm, later(optimizer)], [4])


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (og.Cosine(0.1, 20, final=0.01), lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.01)),
        (
            og.Cosine(0.1, 20, 4),
            lambda o: warmed(o, lambda o: lr_scheduler.CosineAnnealingLR(o, 16)),
        ),
        (og.Linear(0.1, 15, final=0.02), lambda o: lr_scheduler.LinearLR(o, 1, 0.2, 15)),
        (og.Linear(0.1, 12, 4), lambda o: warmed(o, lambda o: lr_scheduler.LinearLR(o, 1, 0, 8))),
        (og.Step(0.1, 3, 0.5), lambda o: lr_scheduler.StepLR(o, 3, 0.5)),
        (og.Step(0.1, 3, 0.5, 4), lambda o: warmed(o, lambda o: lr_scheduler.StepLR(o, 3, 0.5))),
    ],
)
def test_schedule(follow, ours, theirs):
    follow(lambda m: theirs(sgd(m)), optimizer=og.SGD(ours))


def test_groups_under_a_schedule_with_clipping(follow):
    biases = {"weight_decay": 0, "lr": 0.03, "betas": (0.5, 0.9)}

    def theirs(module):
        first, last = module[0], module[2]
        groups = [
            {"params": [first.weight, last.weight]},
            {"params": [first.bias], **biases},
            {"params": [last.bias], **biases, "eps": 0.1},
        ]
        return lr_scheduler.StepLR(torch.optim.AdamW(groups, 0.1, weight_decay=0.5), 4, 0.5)

    groups = {"*.bias": biases, "2.bias": {"eps": 0.1}}
    follow(
        theirs,
        optimizer=og.AdamW(og.Step(0.1, 4, 0.5), weight_decay=0.5, groups=groups),
        clip_norm=0.2,
    )


def supervised_contrastive(y, labels):
    cosines = functional.normalize(y) @ functional.normalize(y).T / 0.5
    losses = []
    for i, row in enumerate(cosines):
        others = torch.arange(len(y)) != i
        if (partners := others & (labels == labels[i])).any():
            losses.append(row[others].logsumexp(0) - row[partners].mean())
    return torch.stack(losses).mean()


SHARES = torch.linspace(-2, 2, 36).sin().reshape(9, 4).softmax(1)
WEIGHT = torch.tensor([1.0, 2.0, 0.5, 3.0])


@pytest.mark.parametrize(
    ("ours", "theirs", "labels"),
    [
        (
            og.CrossEntropy(ignore_index=2, label_smoothing=0.2),
            torch.nn.CrossEntropyLoss(ignore_index=2, label_smoothing=0.2),
            LABELS,
        ),
        (
            og.CrossEntropy(weight=WEIGHT, label_smoothing=0.1),
            torch.nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1),
            LABELS,
        ),
        (og.CrossEntropy(weight=WEIGHT), torch.nn.CrossEntropyLoss(WEIGHT), SHARES),
        ("binary_cross_entropy", functional.binary_cross_entropy_with_logits, SHARES),
        ("mse", functional.mse_loss, SHARES),
        ("l1", functional.l1_loss, SHARES),
        (og.Huber(delta=0.3), torch.nn.HuberLoss(delta=0.3), SHARES),
        (og.Contrastive(0.5), supervised_contrastive, torch.tensor([0, 1, 0, 2, 1, 0, 7, 2, 5])),
        (
            [(0.3, "mse"), (2, "cross_entropy")],
            lambda y, t: 0.3 * functional.mse_loss(y, t) + 2 * functional.cross_entropy(y, t),
            SHARES,
        ),
    ],
)
def test_loss(follow, ours, theirs, labels):
    follow(sgd, their_loss=theirs, labels=labels, loss=ours, optimizer=og.SGD(0.1))
