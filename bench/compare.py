"""Times onnxgrad and PyTorch's three modes on the workloads, and prints a Markdown table.

    python compare.py DIR [NAME...]

DIR keeps the exported models. Each measurement is a process of its own, and they run one after
another. The `onnxgrad` command must be on the PATH.
"""

import json
import statistics
import subprocess
import sys
from dataclasses import astuple, dataclass, fields
from pathlib import Path

HERE = Path(__file__).resolve().parent
NAMES = ["mlp", "cnn", "lstm", "resnet18", "mobilenet_v2", "bert", "gpt"]
MODES = ["default", "tuned", "compile"]


@dataclass
class Figures:
    step_ms: float
    first_step_s: float
    peak_mib: float
    gflops: float = 0
    peak_gflops: float = 0
    peak_gb_per_s: float = 0


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def measure(*command: str | Path) -> Figures:
    found = json.loads(output_of(*command).splitlines()[-1])
    return Figures(
        **{field.name: found[field.name] for field in fields(Figures) if field.name in found}
    )


def in_turns(folder: Path, name: str, precision: str) -> tuple[Figures, list[Figures]]:
    """We run before each of PyTorch's modes, and our median counts."""
    files = [folder / f"{name}.onnx", "--data", folder / f"{name}.npz"]
    ours, peers = [], []
    for mode in MODES:
        ours.append(
            measure(
                "onnxgrad",
                "bench",
                *map(str, files),
                "--precision",
                precision,
                "--json",
                "--limits",
            )
        )
        peers.append(measure(sys.executable, HERE / "pytorch_peer.py", name, mode, precision))
    medians = (statistics.median(column) for column in zip(*map(astuple, ours), strict=True))
    return Figures(*medians), peers


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main(folder: Path, names: list[str]) -> None:
    print(f"PyTorch's figures are for its modes {' / '.join(MODES)}. Ratios are its over ours.\n")
    print_row(
        "workload", "step, ms", "PyTorch", "x default", "x best",
        "first step, s", "PyTorch", "peak, MiB", "PyTorch", "x default",
        "GFLOP/s of peak", "peak GB/s",
    )  # fmt: skip
    print_row(*["---"] * 12)
    ratios = []
    for name in names:
        if not (folder / f"{name}.npz").exists():
            output_of(sys.executable, HERE / "workloads.py", folder, name)
        ours, peers = in_turns(folder, name, "fp32")
        to_default = peers[0].step_ms / ours.step_ms
        to_best = min(peer.step_ms for peer in peers) / ours.step_ms
        in_memory = peers[0].peak_mib / ours.peak_mib
        ratios.append((to_default, to_best, in_memory))
        print_row(
            name,
            f"{ours.step_ms:.4g}",
            " / ".join(f"{peer.step_ms:.4g}" for peer in peers),
            f"{to_default:.2f}",
            f"{to_best:.2f}",
            f"{ours.first_step_s:.2f}",
            " / ".join(f"{peer.first_step_s:.1f}" for peer in peers),
            f"{ours.peak_mib:.0f}",
            " / ".join(f"{peer.peak_mib:.0f}" for peer in peers),
            f"{in_memory:.1f}",
            f"{ours.gflops:.0f} of {ours.peak_gflops:.0f}",
            f"{ours.peak_gb_per_s:.0f}",
        )
    means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
    speeds = (f"{mean:.2f}" for mean in means[:2])
    print_row("geometric mean", "", "", *speeds, "", "", "", "", f"{means[2]:.1f}", "", "")


def compare_autocast(folder: Path, names: list[str]) -> None:
    if "bf16" not in Path("/proc/cpuinfo").read_text():
        print("\nThis CPU has no bfloat16 instruction, so PyTorch's autocast is not timed.")
        return
    print()
    print_row("workload", "bf16 step, ms", "PyTorch's autocast", "x best")
    print_row(*["---"] * 4)
    for name in names:
        ours, peers = in_turns(folder, name, "bf16")
        times = [peer.step_ms for peer in peers]
        listed = " / ".join(f"{each:.4g}" for each in times)
        print_row(name, f"{ours.step_ms:.4g}", listed, f"{min(times) / ours.step_ms:.2f}")


if __name__ == "__main__":
    for part in (main, compare_autocast):
        part(Path(sys.argv[1]), sys.argv[2:] or NAMES)
