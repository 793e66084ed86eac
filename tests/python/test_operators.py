"""ONNX's own node tests, for every operator that we have, and the gradients of those cases."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import onnxgrad as og

REFUSALS = re.compile("not supported|are supported|must hold real numbers")

KNOWN_DIFFERENCES = {
    "small_log_probability.*_expanded": "log(1 + 3e-8), spelled out, is 0 in its own type",
    "averagepool.*include_pad_is_1_ceil_mode_is_True": (
        "it counts what a window overhangs the pads by, which ONNX Runtime and PyTorch do not"
    ),
}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def runnable_cases():
    """A case that needs what we lack must be refused by name, and never answered wrongly."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    for case in cases:
        declared = case.model.graph.input
        # Random masks depend on the generator.
        random = "training_dropout" in case.name and "zero_ratio" not in case.name
        if random or any(not v.type.HasField("tensor_type") for v in declared):
            continue
        given = zip(declared, case.data_sets[0][0], strict=False)
        inputs = {info.name: as_array(value) for info, value in given}
        try:
            og.load(case.model).run(inputs)
        except og.Error as error:
            if REFUSALS.search(str(error)):
                continue
        yield pytest.param(case, inputs, id=case.name)


CASES = list(runnable_cases())


def test_refusals_do_not_hide_what_ran_before():
    assert len(CASES) >= 1450


@pytest.mark.parametrize(("case", "inputs"), CASES)
def test_result(case, inputs, request):
    for pattern, reason in KNOWN_DIFFERENCES.items():
        if re.search(pattern, case.name):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    outputs = og.load(case.model).run(inputs).values()
    for found, wanted in zip(outputs, map(as_array, case.data_sets[0][1]), strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if found.dtype.kind in "biu":
            np.testing.assert_array_equal(found, wanted)
        else:
            # The expected values were themselves computed in the narrow type.
            rtol = max(case.rtol, {"bfloat16": 2**-6, "float16": 2**-8}.get(found.dtype.name, 0))
            np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol, case.atol)


SMOOTH = re.compile(
    "test_(conv|gemm|matmul|batchnorm|instancenorm|(layer|rms|group)_normalization|lstm|gru|rnn|"
    "simple_rnn|averagepool|globalaveragepool|softmax|logsoftmax|sce|nllloss|gelu|mish|softplus|"
    "reduce_(sum|mean|l2|log_sum_exp)|gather|scatter_elements_with_axis|concat|slice|tile|cumsum|"
    "expand|(constant|edge|reflect)_pad|where|transpose|split|div|sigmoid|tanh)"
)


def in_float64(source):
    copy = onnx.ModelProto()
    copy.CopyFrom(source)
    for info in copy.graph.input:
        if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            info.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    return copy


def is_smooth(case, inputs):
    floats = [v for v in inputs.values() if v.dtype.kind not in "biu"]
    ordinary = all(v.dtype == np.float32 and (np.abs(v) < 1e3).all() for v in floats)
    return SMOOTH.match(case.name) and "expanded" not in case.name and floats and ordinary


@pytest.mark.parametrize(("case", "inputs"), [p for p in CASES if is_smooth(*p.values)])
def test_gradient(case, inputs):
    generator = np.random.default_rng(0)
    name, output = next(iter(og.load(case.model).run(inputs).items()))
    if not np.isfinite(output).all():
        pytest.skip("the result is not finite")
    seed = generator.standard_normal(output.shape)
    wrt = [key for key, value in inputs.items() if value.dtype == np.float32]
    gradients = og.load(case.model).vjp(inputs, {name: seed}, wrt=wrt)
    exact = og.load(in_float64(case.model))
    for key in wrt:
        direction = generator.standard_normal(inputs[key].shape)
        moved = [
            exact.run({**inputs, key: inputs[key] + h * direction})[name] for h in (1e-6, -1e-6)
        ]
        slope = np.sum((moved[0] - moved[1]) * seed) / 2e-6
        scale = np.abs(gradients[key] * direction).sum()
        assert np.sum(gradients[key] * direction) == pytest.approx(slope, abs=1e-4 * scale + 1e-5)
