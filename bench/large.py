"""Measures training in little memory, and over a network. Prints Markdown tables.

    python large.py DIR [llama|full|narrow|bound|shards|network...]

DIR has the exported workloads, and keeps the other models. The first two parts need 10 GB of disk,
and the last the right to make network namespaces. The `onnxgrad` command must be on the PATH.
"""

import filecmp
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import llama
import numpy as np
from compare import HERE, output_of, print_head, print_row
from jobs import decoder, write_texts

import onnxgrad as og

NARROW = "--weights bf16 --optimizer-state bf16"
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none -n"


@dataclass
class Run:
    seconds: float
    peak_bytes: int  # Of the largest process.
    metrics: dict[str, float]


def train(model: Path, data: Path, flags: str, output: Path, launcher: str = "") -> Run:
    shutil.rmtree(output, ignore_errors=True)
    # A child's peak starts at its parent's size, so `time` stands between.
    command = [*launcher.split(), "/usr/bin/time", "-f", "peak %M", "onnxgrad", "train", model]
    command += ["--data", data, *flags.split(), "--json", "-o", f"{output}/"]
    begin = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    peak = max(map(int, re.findall(r"peak (\d+)", done.stderr))) * 1024
    return Run(time.perf_counter() - begin, peak, json.loads(done.stdout))


def random_tokens(folder: Path, texts: int, length: int) -> Path:
    ids = np.random.default_rng(0).integers(llama.VOCABULARY, size=(texts, length))
    path = folder / "tokens.npz"
    positions = np.tile(np.arange(length), (texts, 1))
    np.savez(path, input_ids=ids, attention_mask=np.ones_like(ids), position_ids=positions)
    return path


def weights_in(model: Path) -> int:
    trainer = og.Trainer(og.load(model))
    return sum(trainer.model.parameters[name].size for name in trainer.trainable)


def tune_llama(folder: Path) -> None:
    own = folder / "llama"
    own.mkdir(exist_ok=True)
    llama.write(own / "model.onnx")
    size = (own / "model.data").stat().st_size
    print_head("one LoRA step at 512 tokens", "bound, GB", "peak, GB", "command, s")
    for bound in 6, 3:
        flags = f"--lora --max-memory {bound}GB"
        run = train(own, random_tokens(folder, 1, 512), flags, own / "tuned")
        figures = f"{run.peak_bytes / 1e9:.2f}", f"{run.seconds:.0f}"
        print_row(f"Llama-7B's shape, in {size / 1e9:.1f} GB", str(bound), *figures)
    shutil.rmtree(own)


def train_llama(folder: Path) -> None:
    own = folder / "llama"
    own.mkdir(exist_ok=True)
    llama.write(own / "model.onnx", layers=4, is_4_bit=False)
    count = (own / "model.data").stat().st_size // 4
    run = train(own, random_tokens(folder, 2, 128), f"--batch-size 1 {NARROW}", own / "tuned")
    print_head("two steps in full at 128 tokens, in bf16", "peak, bytes a weight")
    print_row(
        f"four such layers, {count / 1e9:.2f} billion weights", f"{run.peak_bytes / count:.2f}"
    )
    shutil.rmtree(own)


def compare_narrow(folder: Path) -> None:
    write_texts(folder)
    model = decoder(folder, "fp32")
    count, flags = weights_in(model), "--batch-size 2 --validation 0.25"
    print_head("SmolLM2 in full", "held-out loss", "peak, bytes a weight", "command, s")
    for name, more, launcher in [
        ("untrained", "--lr 0", ""),
        ("float32", "", ""),
        ("bf16", NARROW, ""),
        ("bf16, to nearest", NARROW, "env ONNXGRAD_SKIP=stochastic-rounding"),
    ]:
        run = train(model, folder / "chats.jsonl", f"{flags} {more}", folder / "tuned", launcher)
        loss = f"{run.metrics['val_loss']:.4f}"
        print_row(name, loss, f"{run.peak_bytes / count:.2f}", f"{run.seconds:.1f}")


def compare_bound(folder: Path) -> None:
    model, data = decoder(folder, "fp32"), random_tokens(folder, 12, 512)
    half = 6 * weights_in(model)
    free = train(model, data, "--batch-size 1", folder / "tuned")
    bound = train(model, data, f"--batch-size 1 --max-memory {half}", folder / "bounded")
    files = [each.name for each in (folder / "tuned").iterdir()]
    is_same = filecmp.cmpfiles(folder / "tuned", folder / "bounded", files, False)[0] == files
    print_head("12 steps of SmolLM2 at 512 tokens", "peak, MiB", "command, s", "same bits")
    print_row("no bound", f"{free.peak_bytes >> 20}", f"{free.seconds:.1f}", "")
    print_row(
        f"{half >> 20} MiB", f"{bound.peak_bytes >> 20}", f"{bound.seconds:.1f}", f"{is_same}"
    )


def compare_shards(folder: Path) -> None:
    model, data = decoder(folder, "fp32"), random_tokens(folder, 16, 256)
    flags = "--batch-size 4 --shard-weights"
    alone = train(model, data, flags, folder / "tuned")
    print_head("4 steps of SmolLM2 at 1,024 tokens", "peak, MiB", "of one", "command, s", "loss")
    for name, run in [
        ("one process", alone),
        ("four sharded replicas", train(model, data, flags, folder / "tuned", f"{MPIRUN} 4")),
    ]:
        memory = f"{run.peak_bytes >> 20}", f"{run.peak_bytes / alone.peak_bytes:.2f}"
        print_row(name, *memory, f"{run.seconds:.1f}", f"{run.metrics['loss']:.5f}")


def compare_links(folder: Path) -> None:
    def step_ms(launcher: str, name: str, mode: str) -> float:
        said = output_of(
            *launcher.split(), sys.executable, HERE / "replica_step.py", folder, name, mode
        )
        return float(json.loads(said.splitlines()[-1])["step_ms"])

    rates = ["1gbit", "10gbit"]
    print_head("two machines of one core", "step alone, ms", *(f"at {rate}" for rate in rates))
    for name in "resnet18", "bert":
        alone = statistics.median(step_ms(f"{MPIRUN} 2", name, "alone") for _ in range(3))
        for mode in "plain", "weights":
            times = (step_ms(f"{HERE}/network.sh {rate}", name, mode) for rate in rates)
            print_row(f"{name}, {mode}", f"{alone:.0f}", *(f"{alone / each:.0%}" for each in times))


PARTS = {
    "llama": tune_llama,
    "full": train_llama,
    "narrow": compare_narrow,
    "bound": compare_bound,
    "shards": compare_shards,
    "network": compare_links,
}

if __name__ == "__main__":
    for part in sys.argv[2:] or PARTS:
        PARTS[part](Path(sys.argv[1]).resolve())
        print()
