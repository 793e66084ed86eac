"""What ONNX's own tests leave out, against ONNX Runtime and finite differences."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from support import (
    assert_close,
    assert_gradients,
    gradients_of_sum,
    graph,
    ints,
    is_float,
    model,
    node,
    normal,
    ones,
    reference,
)

import onnxgrad as og


def single(op, inputs, outputs=("y",), opset=20, **attributes):
    """One node, and its inputs by name. None stands for an absent input."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    given = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    domain, _, op = op.rpartition(".")
    nodes = [helper.make_node(op, names, outputs, domain=domain, **attributes)]
    source = model(
        nodes, inputs={k: (v.dtype, list(v.shape)) for k, v in given.items()}, opset=opset
    )
    del source.graph.output[:]
    source.graph.output.extend(
        helper.make_empty_tensor_value_info(name) for name in outputs if name
    )
    return source, given


def check(op, *inputs, wrt=None, **options):
    source, given = single(op, inputs, **options)
    for found, wanted in zip(
        og.load(source).run(given).values(), reference(source, given), strict=True
    ):
        assert found.dtype == wanted.dtype
        assert_close(found, wanted, 2e-5 if is_float(wanted) else 0)
    wrt = [k for k, v in given.items() if is_float(v)] if wrt is None else wrt
    if wrt:
        assert_gradients(source, given, wrt)


def floats(*values):
    return np.array(values, np.float32)


def bytes_of(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


MAPPINGS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize(
    ("mode", "mapping"), list(itertools.product(["nearest", "linear", "cubic"], MAPPINGS))
)
def test_resize(mode, mapping):
    options = {"mode": mode, "coordinate_transformation_mode": mapping, "wrt": ["x0"]}
    check("Resize", normal(2, 3, 5, 10), None, floats(1, 1, 2, 0.7), **options)
    check("Resize", normal(2, 3, 5, 7), None, None, ints(2, 3, 1, 16), **options)


@pytest.mark.parametrize("shape", [(2, 6, 5), (2, 6, 5, 3), (2, 2, 15), (2, 3, 10)])
def test_a_group_norm_as_exporters_spell_it(shape):
    nodes = [
        node("Reshape", "x,groups", "a"),
        node("InstanceNormalization", "a,scale,bias", "b"),
        node("Reshape", "b,shape"),
    ]
    constants = {"groups": ints(0, 2, -1), "shape": ints(*shape)}
    given = {"x": normal(*shape), "scale": normal(2), "bias": normal(2, seed=1)}
    source = model(nodes, constants, inputs={k: (v.dtype, list(v.shape)) for k, v in given.items()})
    assert_close(og.load(source).run(given)["y"], reference(source, given)[0])
    assert_gradients(source, given, list(given))


def test_older_forms():
    x = normal(1, 2, 3, 4)
    check("Upsample", x, opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear")
    check("Resize", x, floats(1, 1, 2, 3), opset=10, wrt=["x0"])
    check("TopK", x, outputs=("y", "i"), opset=9, k=2, axis=2)
    each = [normal(2, 3, 4, seed=i) for i in range(3)]
    check("BatchNormalization", x, *each, 1 + ones(2, 3, 4), opset=7, spatial=0)
    check("GridSample", x, normal(1, 2, 2, 2), opset=16, mode="bilinear", padding_mode="reflection")


@pytest.mark.parametrize(
    "equation", ["ab,bc,cd->da", "...ij,...jk", "iij,jk->ki", "ab,ab->", "a,b,c", "abc,cbd->ad"]
)
def test_einsum(equation):
    terms = equation.split("->")[0].replace("...", "xy").split(",")
    operands = [normal(*(2 + ord(c) % 3 for c in term), seed=i) for i, term in enumerate(terms)]
    source, given = single("Einsum", operands, equation=equation)
    assert_close(og.load(source).run(given)["y"], np.einsum(equation, *operands))
    assert_gradients(source, given, list(given))


@pytest.mark.parametrize("length", [1, 37, 128, 134, 400, 2048, 2 * 37 * 41])
def test_fourier_transforms_of_any_length(length):
    x = normal(9, length, 2)
    source, given = single("DFT", [x])
    found = og.load(source).run(given)["y"]
    assert_close(found[..., 0] + 1j * found[..., 1], np.fft.fft(x[..., 0] + 1j * x[..., 1]))


def test_regions():
    x = normal(2, 3, 9, 11)
    boxes = floats([1.2, 0.7, 9.3, 7.9], [-2.2, 3.1, 4.4, 12.3], [3.1, 3.2, 3.4, 3.5])
    for ratio, mode in itertools.product([0, 2], ["avg", "max"]):
        check(
            "RoiAlign",
            x,
            boxes,
            ints(1, 0, 1),
            output_height=2,
            output_width=3,
            sampling_ratio=ratio,
            mode=mode,
            wrt=["x0"],
        )
    check(
        "MaxRoiPool", x, np.hstack([floats([1], [0], [1]), boxes]), pooled_shape=[2, 3], wrt=["x0"]
    )


def test_recurrent_activations():
    operands = [normal(4, 2, 3), normal(2, 8, 3), normal(2, 8, 2)]
    names = ["HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "LeakyRelu", "Affine"]
    check(
        "LSTM",
        *operands,
        hidden_size=2,
        direction="bidirectional",
        activations=names,
        activation_alpha=[0.3, 1.5, 0.1, 0.5],
        activation_beta=[0.4, 0.7, 0.2],
    )


def test_long_integer_products_are_exact():
    a, b = 255 - bytes_of(3, 5000) // 8, 255 - bytes_of(5000, 4) // 8
    source, given = single("MatMulInteger", [a, b, np.uint8(1)])
    np.testing.assert_array_equal(og.load(source).run(given)["y"], (a.astype(int) - 1) @ b)
    check(
        "ConvInteger",
        bytes_of(1, 64, 9, 9),
        bytes_of(32, 64, 3, 3),
        np.uint8(3),
        np.uint8(200),
        pads=[1] * 4,
    )


def test_gradients_pass_straight_through_quantization():
    weights = {"s": np.float32(0.1), "z": np.int8(0), "w": bytes_of(3, 2, dtype=np.int8)}
    pair = [node("QuantizeLinear", "x,s,z", "q"), node("DequantizeLinear", "q,s,z")]
    found = gradients_of_sum(model(pair, weights), {"x": floats(0.33, 12.7, 13, -20)}, ["x"])
    assert_close(found["x"], [1, 1, 0, 0])
    dynamic = [
        node("DynamicQuantizeLinear", "x", "q,scale,zero"),
        node("MatMulInteger", "q,w,zero", "i"),
        node("Cast", "i", "f", to=1),
        node("Mul", "f,scale"),
    ]
    found = gradients_of_sum(model(dynamic, weights), {"x": normal(4, 3)}, ["x"])
    assert_close(found["x"], np.tile(weights["w"].sum(1), (4, 1)), 0.02)


@pytest.mark.parametrize(
    "name",
    [
        "int4",
        "uint4",
        "int2",
        "uint2",
        "float4_e2m1fn",
        "float6_e2m3fn",
        "float6_e3m2fn",
        "float8_e8m0fnu",
    ],
)
def test_small_types_are_read_converted_and_saved(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    bits = int(next(filter(str.isdigit, name)))
    codes = np.arange(1, 2**bits, dtype=np.uint8).view(dtype)
    source = model([node("Cast", "w", to=1)], {"w": codes}, inputs={}, opset=28)
    loaded = og.load(source)
    np.testing.assert_array_equal(loaded.run({})["y"], codes.astype(np.float32))
    assert loaded.to_bytes() == source.SerializeToString()
    x = np.exp2(np.arange(-40, 40, dtype=np.float32) / 8)
    x = x if bits == 8 else np.concatenate([x, -x])
    source, given = single(
        "Cast", [x], opset=28, to=helper.np_dtype_to_tensor_dtype(dtype), round_mode="nearest"
    )
    expected = (x.astype(np.int64) if "int" in name else x).astype(dtype)
    np.testing.assert_array_equal(
        og.load(source).run(given)["y"].astype(float), expected.astype(float)
    )


@pytest.mark.parametrize("to", [onnx.TensorProto.INT4, onnx.TensorProto.UINT4])
def test_floats_beyond_4_bits_wrap_as_in_onnx_runtime(to):
    source = model([node("Cast", "x", "q", to=to), node("Cast", "q", to=1)], opset=21)
    given = {"x": np.arange(-20, 20, dtype=np.float32)}
    np.testing.assert_array_equal(og.load(source).run(given)["y"], reference(source, given)[0])


def test_random_operators_have_their_distributions():
    def draw(op, *inputs, **attributes):
        source, given = single(op, inputs, **attributes)
        return og.load(source).run(given)["y"]

    x = draw("RandomNormal", shape=[40000], mean=1.0, scale=2.0)
    assert_close([x.mean(), x.std(), np.mean(abs(x - 1) < 2)], [1, 2, 0.683], 0.02)
    x = draw("RandomUniformLike", ones(40000), low=-1.0, high=3.0)
    assert_close([x.min(), x.mean(), x.max()], [-1, 1, 3], 0.01)
    assert_close(draw("Bernoulli", 0.3 * ones(40000)).mean(), 0.3, 0.03)
    x = draw("Multinomial", np.log(floats([1, 2, 7])), sample_size=40000)
    assert_close(np.bincount(x[0]) / 40000, [0.1, 0.2, 0.7], 0.02)


def test_a_singular_matrix_has_its_cofactors_as_gradient():
    found = gradients_of_sum(model([node("Det", "x")]), {"x": floats([1, 2], [2, 4])}, ["x"])
    assert_close(found["x"], [[4, -2], [-2, 1]])


MASK = np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], np.int32)


@pytest.mark.parametrize(
    "mask", [None, MASK, MASK.sum(1, dtype=np.int32), np.repeat(MASK[:, None], 5, 1)]
)
@pytest.mark.parametrize("causal", [0, 1])
def test_fused_attention(mask, causal):
    x, bias, options = (
        normal(2, 5, 8),
        normal(2, 2, 5, 5),
        {"num_heads": 2, "unidirectional": causal},
    )
    check("com.microsoft.Attention", x, normal(8, 24) / 3, normal(24), mask, None, bias, **options)
    check(
        "com.microsoft.MultiHeadAttention",
        x,
        normal(2, 5, 8, seed=1),
        normal(2, 5, 8, seed=2),
        normal(24),
        mask,
        bias,
        **options,
    )


def test_fused_attention_with_a_past():
    x, past = normal(2, 3, 8), normal(2, 2, 2, 4, 4)
    check(
        "com.microsoft.Attention",
        x,
        normal(8, 24) / 3,
        normal(24),
        None,
        past,
        outputs=("y", "present"),
        num_heads=2,
        unidirectional=1,
    )
    check(
        "com.microsoft.MultiHeadAttention",
        x,
        -x,
        x * x,
        None,
        None,
        None,
        *past,
        outputs=("y", "k", "v"),
        num_heads=2,
        unidirectional=1,
    )


def test_fused_norms_and_activations():
    x, skip, (scale, shift, bias) = normal(2, 5, 8), normal(2, 5, 8, seed=1), normal(3, 8)
    outputs = ("y", "", "", "total")
    check("com.microsoft.SkipLayerNormalization", x, skip, scale, shift, bias, outputs=outputs)
    check("com.microsoft.SkipSimplifiedLayerNormalization", x, skip, scale, bias, outputs=outputs)
    check("SimplifiedLayerNormalization", x, scale, epsilon=1e-3)
    words = bytes_of(2, 5, dtype=np.int32) % 7
    check(
        "com.microsoft.EmbedLayerNormalization",
        words,
        words % 2,
        normal(7, 8),
        normal(6, 8),
        normal(2, 8),
        scale,
        shift,
        MASK,
        outputs=("y", "lengths", "total"),
    )
    for op, inputs in {
        "Gelu": [x],
        "QuickGelu": [x],
        "BiasGelu": [x, bias],
        "FastGelu": [x, bias],
    }.items():
        check(f"com.microsoft.{op}", *inputs)
    check("com.microsoft.FusedMatMul", x, skip, transB=1, alpha=0.5)


@pytest.mark.parametrize(
    ("positions", "interleaved"), [(ints(2), 0), (bytes_of(2, 5, dtype=np.int64) % 9, 1)]
)
def test_fused_rotary_embedding(positions, interleaved):
    check(
        "com.microsoft.RotaryEmbedding",
        normal(2, 5, 8),
        positions,
        *normal(2, 9, 2),
        interleaved=interleaved,
    )


@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, None), (4, None), (4, bytes_of(6, 2)), (8, bytes_of(6, 3))]
)
def test_products_with_packed_weights(bits, zeros):
    check(
        "com.microsoft.MatMulNBits",
        normal(2, 40),
        bytes_of(6, 3, 2 * bits),
        normal(6, 3) / 9,
        zeros,
        K=40,
        N=6,
        bits=bits,
        block_size=16,
    )


def test_sequences_go_in_and_come_out():
    source = model(
        [node("SequenceInsert", "all,x", "more"), node("ConcatFromSequence", "more", axis=0)]
    )
    source.graph.input.append(
        helper.make_tensor_sequence_value_info("all", onnx.TensorProto.FLOAT, None)
    )
    source.graph.output.append(
        helper.make_tensor_sequence_value_info("more", onnx.TensorProto.FLOAT, None)
    )
    loaded = og.load(source)
    for given in ([], [ones(2), ones(3)]):
        found = loaded.run({"all": given, "x": ones(1)})
        assert [len(x) for x in found["more"]] == [*map(len, given), 1]
    gradients = loaded.vjp({"all": given, "x": ones(1)}, {"y": np.arange(6.0)}, wrt=["all[1]"])
    assert gradients["all[1]"].tolist() == [2, 3, 4]
    with pytest.raises(og.Error, match="is a sequence"):
        loaded.run({"all": ones(2), "x": ones(1)})


def test_functions_take_attributes_nest_and_may_not_call_themselves(tmp_path):
    def function(name, nodes, **options):
        imports = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
        return helper.make_function("own", name, ["a", "flag"], ["b"], nodes, imports, **options)

    leaky = node("LeakyRelu", "a", "x")
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    branches = {
        "then_branch": graph([leaky], {}, {"x": None}),
        "else_branch": graph([node("Neg", "a", "x")], {}, {"x": None}),
    }
    inner = function(
        "Inner",
        [node("If", "flag", "b", **branches)],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    outer = function(
        "Outer",
        [
            node("Inner", "a,flag", "t", domain="own"),
            node("Inner", "t,flag", "b", domain="own", slope=0.1),
        ],
    )
    source = model([node("Outer", "x,flag", domain="own")], {"flag": np.True_})
    source.functions.extend([inner, outer])
    loaded, x = og.load(source), {"x": floats(-2, 3)}
    assert_close(loaded.run(x)["y"], [-0.1, 3])
    assert_close(reference(onnx.load_from_string(loaded.to_bytes()), x)[0], [-0.1, 3])
    source.functions[1].node[0].op_type = "Outer"
    with pytest.raises(og.Error, match="calls itself"):
        og.load(source)


@pytest.mark.parametrize("reduction", [None, "add", "max"])
@pytest.mark.parametrize(
    ("axis", "distinct", "whole"),
    [
        (0, (6, 1, 1), (6, 3, 5)),
        (0, (6, 3, 1), (6, 3, 5)),
        (0, (6, 1, 5), (6, 3, 5)),
        (0, (6, 1, 1), (6, 2, 5)),
        (0, (6, 1, 1), (6, 3, 4)),
        (1, (1, 7, 1), (3, 7, 5)),
        (1, (1, 1, 1), (4, 2, 5)),
        (2, (1, 1, 2), (4, 3, 2)),
    ],
)
def test_elements_by_expanded_indices(reduction, axis, distinct, whole):
    given = {"x": normal(4, 3, 5), "i": np.random.default_rng(0).integers(-3, 3, distinct)}
    last = node("GatherElements", "x,all", axis=axis)
    if reduction:
        given["u"] = normal(*whole, seed=1)
        last = node("ScatterElements", "x,all,u", axis=axis, reduction=reduction)
    source = model(
        [node("Expand", "i,shape", "all"), last],
        {"shape": ints(*whole)},
        inputs={k: (v.dtype, list(v.shape)) for k, v in given.items()},
        opset=18,
    )
    assert_close(og.load(source).run(given)["y"], reference(source, given)[0])
    assert_gradients(source, given, [k for k, v in given.items() if is_float(v)])


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([18, 17], {"kernel_shape": [18, 17]}),
        ([900], {"kernel_shape": [300], "strides": [200], "pads": [10, 20]}),
        ([40, 45], {"kernel_shape": [17, 16], "strides": [19, 11], "dilations": [1, 2]}),
        ([8, 15, 9], {"kernel_shape": [7, 7, 6], "strides": [7, 7, 3], "ceil_mode": 1}),
    ],
)
def test_a_large_window_sends_its_gradient_to_the_first_maximum(sizes, options):
    x = np.round(normal(2, 3, *sizes))
    check("MaxPool", x, outputs=("y", "i"), wrt=[], **options)
    winners = reference(*single("MaxPool", [x], ("y", "i"), **options))[1]
    (gradient,) = gradients_of_sum(*single("MaxPool", [x], **options), ["x0"]).values()
    assert_close(gradient.ravel(), np.bincount(winners.ravel(), minlength=x.size))


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [1, 3, 4, 50, 100])
def test_top_k_keeps_ties_in_order(k, largest):
    x = np.round(3 * normal(3, 100))
    check("TopK", x, ints(k), outputs=("y", "i"), wrt=[], largest=largest)


@pytest.mark.parametrize(
    ("each", "x", "message"),
    [
        (node("MaxUnpool", "x,x", kernel_shape=[2**20] * 4), ones(*[1] * 6), "the kernel"),
        (node("Scan", "x", num_scan_inputs=-(2**63), body=graph([], {}, {})), ones(1), "num_scan"),
        (node("BatchNormalization", "x,w,w,w,w", training_mode=1), ones(), "a scalar"),
    ],
)
def test_what_fuzzing_found(each, x, message):
    with pytest.raises(og.Error, match=message):
        og.load(model([each], {"w": ones(3)})).run({"x": x})
