"""One workload's steps for gpu.py: ours, PyTorch's eager one, and that with CUDA graphs.

    python gpu_steps.py DIR NAME PRECISION

A number on its input prepares so many times the batch. The next line times that, in milliseconds.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import workloads

import onnxgrad as og

# The CPU serves to try this script out.
DEVICE = os.environ.get("BENCH_DEVICE", "cuda")

Step = Callable[[], object]


def pytorch_step(name: str, batch: dict[str, torch.Tensor], precision: str, compiled: bool) -> Step:
    model, x = workloads.load(name).model.train().to(DEVICE), batch["x"]
    if x.dim() == 4:
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def loss() -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16"):
            logits = model(x).flatten(0, -2)
            return torch.nn.functional.cross_entropy(logits, batch["labels"].flatten())

    forward = torch.compile(loss, mode="reduce-overhead", dynamic=False) if compiled else loss

    def step() -> None:
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()

    return step


def milliseconds(step: Step, count: int) -> float:
    wait = getattr(torch, DEVICE).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return 1e3 * (time.perf_counter() - start) / count


def measure(folder: Path, name: str, precision: str, factor: int) -> None:
    work = workloads.load(name)
    batch = {
        key: torch.cat([tensor] * factor).to(DEVICE)
        for key, tensor in {"x": work.x, "labels": work.labels}.items()
    }
    model = og.load(folder / f"{name}.onnx", device=DEVICE)
    trainer = og.Trainer(model, optimizer=og.AdamW(1e-4), precision=precision)
    steps: list[Step] = [partial(trainer.step, batch)]
    steps += [pytorch_step(name, batch, precision, compiled) for compiled in (False, True)]
    for step in steps:
        milliseconds(step, 4)
        torch.cuda.empty_cache()
    print([], flush=True)
    sys.stdin.readline()
    counts = [max(round(100 / milliseconds(step, 3)), 3) for step in steps]
    rounds = [list(map(milliseconds, steps, counts)) for _ in range(5)]
    print(json.dumps([statistics.median(each) for each in zip(*rounds, strict=True)]), flush=True)


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    while line := sys.stdin.readline():
        measure(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(line))
        torch.compiler.reset()
        torch.cuda.empty_cache()
