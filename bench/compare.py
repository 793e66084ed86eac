"""Times onnxgrad, PyTorch's three modes and JAX on the workloads, and prints a Markdown table.

    python compare.py DIR [NAME...]

DIR keeps the exported models. Each measurement is a process of its own, and they run one after
another. The `onnxgrad` command must be on the PATH. The ratios are also drawn, in DIR/speed.svg.
"""

import json
import os
import statistics
import subprocess
import sys
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from chart import draw

HERE = Path(__file__).resolve().parent
NAMES = ["mlp", "cnn", "lstm", "resnet18", "mobilenet_v2", "bert", "gpt"]
MODES = ["default", "tuned", "compile"]
IN_JAX = ["mlp", "bert", "gpt"]
ONLY_AVX2 = {
    "ONNXGRAD_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass
class Figures:
    step_ms: float
    peak_mib: float
    first_step_s: float = 0
    gflops: float = 0
    peak_gflops: float = 0
    peak_gb_per_s: float = 0


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def export(folder: Path, name: str) -> None:
    if not (folder / f"{name}.npz").exists():
        output_of(sys.executable, HERE / "workloads.py", folder, name)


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


def print_head(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def compare_all(folder: Path, names: list[str]) -> list[float]:
    print(f"PyTorch's figures are for its modes {' / '.join(MODES)}. Ratios are its over ours.\n")
    print_head(
        "workload", "step, ms", "PyTorch", "JAX", "x default", "x best",
        "first step, s", "PyTorch", "peak, MiB", "PyTorch", "x default",
        "GFLOP/s of peak", "peak GB/s",
    )  # fmt: skip
    ratios = []
    for name in names:
        export(folder, name)
        ours, peers = in_turns(folder, name, "fp32")
        to_default = peers[0].step_ms / ours.step_ms
        jax = [measure(sys.executable, HERE / "jax_peer.py", name)] if name in IN_JAX else []
        to_best = min(peer.step_ms for peer in peers + jax) / ours.step_ms
        in_memory = peers[0].peak_mib / ours.peak_mib
        ratios.append((to_default, to_best, in_memory))
        print_row(
            name,
            f"{ours.step_ms:.4g}",
            " / ".join(f"{peer.step_ms:.4g}" for peer in peers),
            f"{jax[0].step_ms:.4g}" if jax else "",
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
    print_row("geometric mean", "", "", "", *speeds, "", "", "", "", f"{means[2]:.1f}", "", "")
    return [*(row[1] for row in ratios), means[1]]


def compare_times(folder: Path, names: list[str], precision: str, title: str) -> list[float]:
    print()
    print_head(title, "step, ms", "PyTorch", "x best")
    ratios = []
    for name in names:
        ours, peers = in_turns(folder, name, precision)
        ratios.append(min(peer.step_ms for peer in peers) / ours.step_ms)
        listed = " / ".join(f"{peer.step_ms:.4g}" for peer in peers)
        print_row(name, f"{ours.step_ms:.4g}", listed, f"{ratios[-1]:.2f}")
    ratios.append(statistics.geometric_mean(ratios))
    print_row("geometric mean", "", "", f"{ratios[-1]:.2f}")
    return ratios


def main(folder: Path, names: list[str]) -> None:
    series = {"fp32": compare_all(folder, names)}
    features = Path("/proc/cpuinfo").read_text()
    if "bf16" in features:
        series["bf16, over autocast"] = compare_times(folder, names, "bf16", "bf16 and autocast")
    if "amx_bf16" in features:
        os.environ["ONNXGRAD_ISA"] = "avx512"  # PyTorch has no use for AMX in float32.
        series["fp32, without AMX"] = compare_times(folder, names, "fp32", "ours held to AVX-512")
    if "avx512f" in features:
        # The code that torch.compile has cached holds only for the vectors that it was made for.
        os.environ.update(ONLY_AVX2, TORCHINDUCTOR_CACHE_DIR=str(folder.resolve() / "avx2"))
        series["fp32, only AVX2"] = compare_times(folder, names, "fp32", "both held to AVX2")
    title = "A training step: times as fast as the best peer"
    draw(folder / "speed.svg", title, [*names, "geometric mean"], series)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or NAMES)
