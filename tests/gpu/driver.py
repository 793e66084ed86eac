"""What these tests need of the driver, which may be the stand-in."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT

CUDA = ctypes.CDLL("libcuda.so.1")
IS_STAND_IN = hasattr(CUDA, "stand_in_count")
only_stand_in = pytest.mark.skipif(not IS_STAND_IN, reason="it needs the stand-in")


def count(name):
    CUDA.stand_in_count.restype = ctypes.c_int64
    return CUDA.stand_in_count(name.encode())


def counted(work, *names):
    """By how much `work` raises each count."""
    before = [count(name) for name in names]
    work()
    return [count(name) - old for name, old in zip(names, before, strict=True)]


def in_new_process(code, prefix=(), **variables):
    """What it prints."""
    paths = ":".join([os.environ["PYTHONPATH"], f"{ROOT}/tests/python", f"{ROOT}/tests/gpu"])
    start = "from support import *\nfrom driver import count\n"
    environment = os.environ | {"PYTHONPATH": paths} | variables
    command = [*prefix, sys.executable, "-c", start + code]
    return subprocess.check_output(command, env=environment, text=True)


class OnGpu:
    """An array in the first GPU's memory, as another library would offer it."""

    def __init__(self, array):
        self.like = np.zeros_like(array)
        context, stream, self.address = (ctypes.c_void_p() for _ in range(3))
        size, source = ctypes.c_size_t(array.nbytes), ctypes.c_void_p(array.ctypes.data)
        statuses = [
            CUDA.cuInit(0),
            CUDA.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0),
            CUDA.cuCtxPushCurrent_v2(context),
            CUDA.cuStreamCreate(ctypes.byref(stream), 0),
            CUDA.cuMemAlloc_v2(ctypes.byref(self.address), size),
            CUDA.cuMemcpyHtoDAsync_v2(self.address, source, size, stream),
            CUDA.cuStreamSynchronize(stream),
            CUDA.cuCtxPopCurrent_v2(ctypes.byref(context)),
        ]
        assert not any(statuses)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **unused):
        capsule = self.like.__dlpack__()
        pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        start = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        # A DLTensor begins with its data and its kind of device.
        ctypes.c_void_p.from_address(start).value = self.address.value
        ctypes.c_int32.from_address(start + 8).value = 2
        return capsule
