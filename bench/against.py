"""Compares this build with another on the workloads: its programs, its bits and its step time.

    python against.py DIR OTHER [NAME...] [--no-times]

DIR keeps the exported models, and what is recorded of each build. OTHER is the `python` folder of
the other build tree, and this one's must be in PYTHONPATH. A change that only moves code must
leave all programs and bits as they were. The exit status is 1 if any differ.
"""

import argparse
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from compare import NAMES, export

import onnxgrad as og

PRECISIONS = ["fp32", "bf16"]
FAMILIES = [["amx", "avx512", "avx2", "portable"], ["neon", "portable"]]
ROUNDS, ROUND_SECONDS = 21, 0.15


def start(model: Path, precision: str) -> tuple[og.Trainer, dict[str, np.ndarray]]:
    batch = dict(np.load(model.with_suffix(".npz")))
    if og.instruction_set() == "portable":  # It is some ten times slower.
        batch = {name: array[: max(len(array) // 8, 1)] for name, array in batch.items()}
    return og.Trainer(og.load(model), optimizer=og.AdamW(1e-4), precision=precision), batch


def hash_results(model: Path, precision: str) -> None:
    """Prints a hash of the losses of two steps, and of all weights after them."""
    trainer, batch = start(model, precision)
    digest = hashlib.sha256(json.dumps([trainer.step(batch) for _ in range(2)]).encode())
    for array in trainer.model.state.values():
        digest.update(array.data)
    print(digest.hexdigest()[:16])


def serve_times(model: Path, precision: str) -> None:
    """Answers each line of standard input with the median seconds of a few steps."""
    trainer, batch = start(model, precision)
    for _ in sys.stdin:
        times: list[float] = []
        while sum(times) < ROUND_SECONDS:
            before = time.perf_counter()
            trainer.step(batch)
            times.append(time.perf_counter() - before)
        print(statistics.median(times), flush=True)


def launch(build: Path, *arguments: str | Path, **variables: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, __file__, *arguments],
        env=os.environ | {"PYTHONPATH": str(build)} | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def record(build: Path, model: Path, precision: str, isa: str) -> Path:
    """A folder with the dump of each pass and the hash. It is kept until the build changes."""
    stamp = next(build.glob("onnxgrad/_core*.so")).stat().st_mtime_ns
    folder = model.parent / "records" / str(stamp) / f"{model.stem}-{precision}-{isa}"
    if not (folder / "hash").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        run = launch(build, "hash", model, precision, ONNXGRAD_ISA=isa, ONNXGRAD_DUMP=str(folder))
        found = run.communicate()[0]
        if run.returncode != 0:
            sys.exit(f"{build} failed on {model}")
        (folder / "hash").write_text(found)
    return folder


def program_in(folder: Path) -> list[str]:
    """Its steps and their kernels, without comments. It is empty for a build that cannot dump."""
    lines = "".join(path.read_text() for path in sorted(folder.glob("*-kernels.txt"))).splitlines()
    return [line for line in lines if not line.lstrip().startswith("#")]


def differences(builds: list[Path], model: Path) -> list[str]:
    best = og.instruction_set()
    family = next(each for each in FAMILIES if best in each)
    found = []
    for isa in family[family.index(best) :]:
        for precision in PRECISIONS:
            ours, theirs = (record(build, model, precision, isa) for build in builds)
            if (ours / "hash").read_text() != (theirs / "hash").read_text():
                found.append(f"bits in {precision} on {isa}")
            if program_in(theirs) and program_in(ours) != program_in(theirs):
                found.append(f"programs: diff -r {theirs} {ours}")
    return found


def time_ratios(builds: list[Path], model: Path) -> list[float]:
    """Ours over theirs, for each round. They take turns, and who goes first alternates."""

    def ask(server: subprocess.Popen[str]) -> float:
        assert server.stdin and server.stdout
        print(file=server.stdin, flush=True)
        return float(server.stdout.readline())

    with launch(builds[0], "time", model, "fp32") as ours:  # noqa: SIM117
        with launch(builds[1], "time", model, "fp32") as theirs:
            ratios = []
            for turn in range(ROUNDS + 1):
                seconds = {each: ask(each) for each in (ours, theirs)[:: 1 if turn % 2 else -1]}
                ratios.append(seconds[ours] / seconds[theirs])
    return ratios[1:]  # The first round compiles.


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--no-times", action="store_true")
    given = parser.parse_args()
    builds = [Path(og.__file__).parents[1], given.other.resolve()]
    print(
        "| workload | what differs | step time, this over that | its quartiles |\n|---|---|---|---|"
    )
    status = 0
    for name in given.names:
        export(given.folder, name)
        model = given.folder / f"{name}.onnx"
        found = differences(builds, model)
        status |= bool(found)
        times = "|"
        if not given.no_times:
            low, median, high = statistics.quantiles(time_ratios(builds, model))
            times = f"{median:.3f} | {low:.3f} to {high:.3f}"
        print(f"| {name} | {'; '.join(found) or 'nothing'} | {times} |", flush=True)
    return status


if __name__ == "__main__":
    if task := {"hash": hash_results, "time": serve_times}.get("".join(sys.argv[1:2])):
        task(Path(sys.argv[2]), sys.argv[3])
    else:
        sys.exit(main())
