"""Times steps on one thread for each process. Rank 0 prints one JSON line.

    mpirun -n 2 python replica_step.py DIR NAME MODE

MODE is `alone` (no exchange), `plain`, `sharded` (the optimizer), `weights` (sharded too), or
PyTorch's tuned mode as `ddp`.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pytorch_peer import tune_process

RANK = int(os.environ["OMPI_COMM_WORLD_RANK"])
SIZE = int(os.environ["OMPI_COMM_WORLD_SIZE"])


def pytorch_step(name: str, meeting: Path) -> Callable[[], object]:
    tune_process()
    import torch
    import workloads

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", meeting.as_uri(), rank=RANK, world_size=SIZE)
    work = workloads.load(name)
    model, x = work.model.train(), work.x
    if x.dim() == 4:
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    shared = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(shared(x), work.labels).backward()
        optimizer.step()

    return step


def main(folder: Path, name: str, mode: str) -> None:
    found: dict[str, float] = {}
    if mode == "ddp":
        step = pytorch_step(name, folder.resolve() / f"meeting{os.getppid()}")
    else:
        import onnxgrad as og

        og.set_threads(1)
        batch = dict(np.load(folder / f"{name}.npz"))
        trainer = og.Trainer(
            og.load(folder / f"{name}.onnx"),
            optimizer=og.AdamW(1e-4),
            distributed=mode != "alone",
            shard_optimizer=mode == "sharded",
            shard_weights=mode == "weights",
        )
        trainer.step(batch)
        found["optimizer_mib"] = trainer.optimizer_bytes / 2**20

        def step() -> object:
            return trainer.step(batch)

    times = []
    for _ in range(9):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    found["step_ms"] = 1e3 * statistics.median(times[2:])
    found["peak_mib"] = (
        int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    )
    if RANK == 0:
        print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
