"""ONNX's own backend tests, and the gradients of all of them that have any."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from support import (
    DEVICE,
    ROOT,
    assert_gradients,
    is_float,
    is_older,
    needs_onnx,
    node,
    ones,
    spread,
)

import onnxgrad as og
from onnxgrad import backend


def with_its_files(case):
    def tensors(folder, kind):
        count = len(list(folder.glob(f"{kind}_*.pb")))
        return [onnx.load_tensor(folder / f"{kind}_{i}.pb") for i in range(count)]

    if case.model is None:
        case.model = onnx.load(Path(case.model_dir) / "model.onnx")
        sets = Path(case.model_dir).glob("test_data_set*")
        case.data_sets = [(tensors(each, "input"), tensors(each, "output")) for each in sets]
    return case


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {
        c.name: with_its_files(c) for k in ("node", "simple") for c in load_model_tests(kind=k)
    }

# Each of these must be refused by name.
REFUSED = {
    "string|strnorm|regex|tfidf|label_encoder_tensor": "strings",
    "image_decoder": "image decoding",
    "tree_ensemble": "trees",
    "dequantizepacked_(iq4|mxfp4|empty)": "GGUF's formats with codebooks or nested scales",
}
DIFFERENT = {
    "cast(like)?_FLOAT(16)?_to_U?INT[24](_|$)": "out of range, where we wrap as ONNX Runtime does",
    "bernoulli|training_dropout(?!.*zero_ratio)": "it expects NumPy's random numbers",
    "dft_inverse(_opset19)?$": "it expects its own rounding error, 2e-7, where the result is 0",
    "attention_4d_causal_fp16_expanded": "two results differ by two steps of float16",
    "averagepool.*include_pad_is_1_ceil_mode_is_True": "ONNX Runtime and PyTorch agree with us",
    "loop16_seq_none": "ONNX's runner cannot compare a sequence that holds a scalar",
}

CHANGED_IN_1_24 = (
    "maxunpool_export_with_output_shape|downsample_scales_.*_align_corners|averagepool.*pad_is_1"
)


def reason_in(reasons, name):
    return next((reason for pattern, reason in reasons.items() if re.search(pattern, name)), None)


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


@needs_onnx
def test_the_docs_count_the_cases_that_pass():
    """Each excused case must fail in `test_result`, and each other one pass."""
    passing = sum(not reason_in(REFUSED | DIFFERENT, name) for name in CASES)
    claim = f"passes {passing:,} ({passing / len(CASES):.1%}) of the {len(CASES):,} backend tests"
    assert claim in (ROOT / "docs/operators.md").read_text()


@pytest.mark.parametrize("name", CASES)
def test_result(name, request):
    case = CASES[name]
    if is_older(onnx, 1, 24) and re.search(CHANGED_IN_1_24, name):
        pytest.skip("it expects another result than onnx 1.24 does")
    if reason_in(REFUSED, name):
        with pytest.raises(og.Error, match=r"not supported|must hold real numbers"):
            backend.run_model(case.model, arrays(case.data_sets[0][0]))
        return
    if reason := reason_in(DIFFERENT, name):
        failure = pytest.mark.xfail(reason=reason, raises=(AssertionError, TypeError), strict=True)
        request.applymarker(failure)
    prepared = backend.prepare(case.model, DEVICE)
    for inputs, outputs in case.data_sets:
        found = prepared.run(arrays(inputs))
        Runner.assert_similar_outputs(arrays(outputs), found, case.rtol, case.atol)


def test_one_node_and_named_inputs():
    assert backend.run_node(node("Add", "a,a"), [ones(1), ones(1)]).y.tolist() == [2]
    assert backend.run_node(node("Neg", "a"), {"a": ones(1)})[0].tolist() == [-1]
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA:99")


@needs_onnx
def test_the_list_of_operators_is_current():
    page = subprocess.check_output([sys.executable, ROOT / "scripts/list_operators.py"], text=True)
    assert page == (ROOT / "docs/operator_list.md").read_text()


def settings_of(name):
    """The inputs that their operator's schema says have no derivative, such as Resize's scales."""
    graph = CASES.get(re.sub("_expanded.*", "", name), CASES[name]).model.graph
    fixed = {
        "Resize": (1, 2),
        "Upsample": (1,),
        "Range": (0, 1, 2),
        "OneHot": (0, 1),
        "Dropout": (1,),
    }
    return {
        each.input[i]
        for each in graph.node
        for i in fixed.get(each.op_type, ())
        if i < len(each.input)
    }


def sweep():
    for name, case in CASES.items():
        if reason_in(REFUSED | DIFFERENT, name):
            continue
        graph, (given, expected) = case.model.graph, map(arrays, case.data_sets[0])
        inputs = spread(dict(zip((v.name for v in graph.input), given, strict=False)))
        outputs = spread(dict(zip((v.name for v in graph.output), expected, strict=True)))
        wrt = [key for key, x in inputs.items() if is_float(x) and key not in settings_of(name)]
        # What rounds to 8 bits or fewer passes gradients straight through, and has its own tests.
        if wrt and any(is_float(y) and y.itemsize > 1 for y in outputs.values()):
            yield pytest.param(case, inputs, wrt, [*outputs.values()], id=name)


@pytest.mark.parametrize(("case", "inputs", "wrt", "outputs"), list(sweep()))
def test_gradient(case, inputs, wrt, outputs):
    generator = np.random.default_rng(0)
    moved = dict(inputs)
    for key in wrt:
        # The cases favour ties, kinks and the ends of ranges, where there is no derivative.
        x = np.nan_to_num(inputs[key].astype(np.float64), nan=1, posinf=3, neginf=-3).clip(
            -100, 100
        )
        is_coarse = x.size > 1 and (np.ptp(x) == 0 or inputs[key].dtype.name == "bfloat16")
        noise = generator.uniform(0.004, 0.009, x.shape) * (50 if is_coarse else 1)
        moved[key] = np.asarray(x + noise, inputs[key].dtype)
    halves = any(is_float(x) and x.itemsize == 2 for x in [*inputs.values(), *outputs])
    assert_gradients(case.model, moved, wrt, 0.05 if halves else 1e-3)
