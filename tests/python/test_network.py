"""Replicas on two machines, which are network namespaces, over TCP."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, assert_close, call, fresh_mlp, normal, saved

import onnxgrad as og

NETWORK = ["timeout", "--signal=KILL", "120", ROOT / "bench/network.sh", "10gbit"]
TRAIN = "train model.onnx --data train.npz --batch-size 16 --epochs 2 --optimizer sgd --lr 0.01"
HAS_NAMESPACES = (
    shutil.which("tc", path=f"{os.environ['PATH']}:/usr/sbin")
    and subprocess.run(["unshare", "--map-root-user", "--net", "true"]).returncode == 0
)


@pytest.mark.skipif(not HAS_NAMESPACES, reason="it needs iproute2, and the right to unshare")
@pytest.mark.parametrize("sharding", ["", "--shard-weights"])
def test_a_link_that_is_cut_ends_all_and_the_checkpoint_resumes(sharding, in_tmp):
    saved(fresh_mlp(300, 400, 400, 5))
    np.savez("train.npz", x=normal(2400, 300), labels=normal(2400, 300)[:, :5].argmax(1))
    flags = f"{sharding} --threads 1 --checkpoint run.safetensors --checkpoint-every 20 --resume"
    # What a replica says behind a cut link does not reach mpirun.
    line = f"exec onnxgrad {TRAIN} {flags} --momentum 0.5 --json -o tuned.onnx"
    command = [*NETWORK, "sh", "-c", line + " 2> said$OMPI_COMM_WORLD_RANK"]
    with subprocess.Popen(command, env=os.environ | {"ONNXGRAD_TIMEOUT": "3"}) as run:
        while run.poll() is None and not Path("run.safetensors").exists():
            time.sleep(0.005)
        Path("cut").touch()
    assert run.returncode > 0
    assert any("has waited 3 s for the others" in each.read_text() for each in Path().glob("said?"))
    assert not Path("tuned.onnx").exists()

    Path("cut").unlink()
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "resuming from" in Path("said0").read_text()
    assert "on 2 replicas" in Path("said0").read_text()
    alone = call(f"{TRAIN} --momentum 0.5 --json -o alone.onnx")
    assert json.loads(done.stdout) == pytest.approx(json.loads(alone.stdout), rel=1e-3)
    found = og.load("tuned.onnx").state
    for name, value in og.load("alone.onnx").state.items():
        assert_close(found[name], value, 1e-2)
