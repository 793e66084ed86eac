"""Memory stays level over many trainers and shapes."""

import ctypes
import gc
import itertools
from pathlib import Path

import numpy as np
from support import (
    linear,
    ones,
)

import onnxgrad as og


def test_memory_levels_off():
    def resident():
        gc.collect()
        # What is free, earlier tests may have left resident or not.
        ctypes.CDLL(None).malloc_trim(0)
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    kept, sizes = og.Trainer(og.load(linear(64, 64))), itertools.count(1)

    def some_rounds():
        for size in itertools.islice(sizes, 250):
            batch = {"x": ones(size, 64), "labels": np.zeros(size, np.int64)}
            for trainer in (kept, og.Trainer(og.load(linear(64, 64)))):
                trainer.step(batch)
        return resident()

    before = some_rounds()
    assert some_rounds() - before < 4 << 20
