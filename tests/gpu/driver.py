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
    """An array in the first GPU's memory, as another library would offer it.

    One that is `late` is still being made on a side stream, until it is asked for with a stream.
    """

    def __init__(self, array, late=False):
        self.like, self.coming = np.zeros_like(array), array if late else None
        self.context, self.stream, self.address = (ctypes.c_void_p() for _ in range(3))
        assert not CUDA.cuInit(0)
        assert not CUDA.cuDevicePrimaryCtxRetain(ctypes.byref(self.context), 0)
        self.call("cuStreamCreate", ctypes.byref(self.stream), 0)
        self.call("cuMemAlloc_v2", ctypes.byref(self.address), ctypes.c_size_t(array.nbytes))
        self.fill(self.like if late else array)

    def call(self, function, *arguments):
        assert not CUDA.cuCtxPushCurrent_v2(self.context)
        assert not getattr(CUDA, function)(*arguments)
        assert not CUDA.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def fill(self, array):
        size, source = ctypes.c_size_t(array.nbytes), ctypes.c_void_p(array.ctypes.data)
        self.call("cuMemcpyHtoDAsync_v2", self.address, source, size, self.stream)
        self.call("cuStreamSynchronize", self.stream)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **unused):
        if stream == 1 and self.coming is not None:
            self.fill(self.coming)
        capsule = self.like.__dlpack__()
        pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        start = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        # A DLTensor begins with its data and its kind of device.
        ctypes.c_void_p.from_address(start).value = self.address.value
        ctypes.c_int32.from_address(start + 8).value = 2
        return capsule
