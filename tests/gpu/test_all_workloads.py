"""The seven workloads against the CPU device."""

import re

import numpy as np
import pytest
from compare import NAMES
from driver import IS_STAND_IN, counted, only_stand_in
from support import exported_workload

import onnxgrad as og


@pytest.fixture(params=NAMES)
def workload(request):
    return exported_workload(request.param)


@only_stand_in
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_kernel_compiles_none_falls_back_and_a_step_is_one_graph(
    workload, precision, monkeypatch, tmp_path
):
    monkeypatch.setenv("STAND_IN", "dry")
    monkeypatch.setenv("ONNXGRAD_DUMP", str(tmp_path))
    path, batch = workload
    trainer = og.Trainer(og.load(path, device="cuda"), precision=precision)
    assert counted(lambda: trainer.step(batch), "launches") > [0]
    graphs, nodes, chain = counted(lambda: trainer.step(batch), "graphs", "nodes", "longest chains")
    print(f"{nodes} nodes, and at most {chain} in a chain")
    assert graphs == 1
    kernels = set(
        re.findall(r"^  kernel (.*)", max(tmp_path.glob("*kernels.txt")).read_text(), re.M)
    )
    assert "gemm" in kernels
    assert not kernels & {"widened-cudnn", "direct"}


def test_a_replayed_step_goes_where_the_cpus_does(workload):
    path, batch = workload
    if IS_STAND_IN and path.stat().st_size > 5e6:
        batch = {name: array[: max(len(array) // 8, 1)] for name, array in batch.items()}
    found = []
    for device in "cpu", "cuda":
        # With so large an epsilon, the step follows the gradient, and not only its signs.
        optimizer = og.AdamW(0, eps=1, weight_decay=0)
        trainer = og.Trainer(og.load(path, device=device), optimizer=optimizer)
        # What this leaves in memory is of no use to a kernel that starts too soon.
        trainer.step({name: np.flip(array).copy() for name, array in batch.items()})
        trainer.lr = 1
        before = dict(trainer.model.state)
        loss = trainer.step(batch)
        found.append((loss, {k: v - before[k] for k, v in trainer.model.state.items()}))
    (expected_loss, expected), (loss, moves) = found
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    # An activation that rounds to the other side of a kink moves all earlier gradients a little.
    share = 0.03 if "net" in path.name or path.stem == "cnn" else 1e-3
    floor = 1e-4 * max(map(np.linalg.norm, expected.values()))
    for name, move in expected.items():
        assert np.linalg.norm(moves[name] - move) <= share * np.linalg.norm(move) + floor, name
