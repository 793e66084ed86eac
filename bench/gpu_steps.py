"""One side's rows of one workload, for gpu.py.

python gpu_steps.py DIR onnxgrad|pytorch NAME
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from compare import print_row
from gpu import SWITCHES

import onnxgrad as og

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The CPU serves to try this script out.
DEVICE = os.environ.get("BENCH_DEVICE", "cuda")
FACTORS, PRECISIONS = [1, 8], ["fp32", "bf16"]

Step = Callable[[], object]
Batch = dict[str, torch.Tensor]


def our_step(path: Path, batch: Batch, precision: str, skipped: str) -> Step:
    os.environ["ONNXGRAD_SKIP"] = skipped
    trainer = og.Trainer(
        og.load(path, device=DEVICE), optimizer=og.AdamW(1e-4), precision=precision
    )
    return partial(trainer.step, batch)


def drop_masks(model: "PreTrainedModel") -> None:
    """Keeps transformers from passing a mask to scaled_dot_product_attention.

    During graph capture it would build a dense one, which rules out flash attention. It builds
    none for an attention function that is registered under a new name.
    """
    from transformers import AttentionInterface

    AttentionInterface.register("maskless", AttentionInterface()["sdpa"])
    model.set_attn_implementation("maskless")


def pytorch_step(name: str, batch: Batch, precision: str, as_graph: bool) -> Step:
    import workloads  # It takes seconds, which our side need not wait for.

    model, x = workloads.load(name).model.train().to(DEVICE), batch["x"]
    if isinstance(model, workloads.Logits):
        drop_masks(model.model)
    if x.dim() == 4:
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    as_graph = as_graph and DEVICE == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True, capturable=as_graph)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(
            DEVICE, torch.bfloat16, precision == "bf16", cache_enabled=not as_graph
        ):
            logits = model(x).flatten(0, -2)
            loss = torch.nn.functional.cross_entropy(logits, batch["labels"].flatten())
        loss.backward()
        optimizer.step()

    if not as_graph:
        return step
    # PyTorch's manual asks for a warm-up on a side stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        seconds_of(step, 3)
    graph = torch.cuda.CUDAGraph()
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        step()
    return lambda: (graph.replay(), step)  # The graph reads memory that `step` holds.


def seconds_of(step: Step, count: int) -> float:
    wait = getattr(torch, DEVICE).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return (time.perf_counter() - start) / count


def milliseconds(step: Step) -> float:
    seconds_of(step, 4)
    count = max(round(0.03 / seconds_of(step, 2)), 3)
    return 1e3 * statistics.median(seconds_of(step, count) for _ in range(3))


def main(folder: Path, side: str, name: str) -> None:
    arrays = np.load(folder / f"{name}.npz")
    for factor, precision in product(FACTORS, PRECISIONS):
        batch = {key: torch.cat([torch.tensor(arrays[key])] * factor).to(DEVICE) for key in arrays}
        kept = folder / f"{name}.{precision}.{factor}.ms"
        if side == "onnxgrad":
            step = partial(our_step, folder / f"{name}.onnx", batch, precision)
            kept.write_text(str(ours := milliseconds(step(""))))
            without = [milliseconds(step(each)) / ours for each in SWITCHES if factor == 1]
            figures = [ours, *without]
        else:
            ours = float(kept.read_text()) if kept.exists() else np.nan
            times = [
                milliseconds(pytorch_step(name, batch, precision, each)) for each in (False, True)
            ]
            figures = [*times, *(each / ours for each in times)]
        print_row(
            f"{name}, {precision}, {factor} x the batch", *(f"{each:.3g}" for each in figures)
        )


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
