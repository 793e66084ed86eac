"""Conv against ONNX's reference, its two gradients, and its refusals."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from support import assert_close, gradients_of_sum, graphcore, model, node, normal, ones, reference

import onnxgrad as og


@st.composite
def convolutions(draw):
    """Some have so many positions that few filters are computed for several at once."""
    is_large = draw(st.booleans())
    rank = draw(st.integers(1, 3 - is_large))

    def numbers(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel, dilations = numbers(1, 3), numbers(1, 2)
    sizes = [
        d * (k - 1) + more for k, d, more in zip(kernel, dilations, numbers(1, 6), strict=True)
    ]
    group, channels, filters = draw(st.integers(1, 3)), *numbers(1, 9, 2)
    batch = draw(st.integers(1, 3))
    if is_large:
        group, batch, sizes[-1] = 1, 128, sizes[-1] + draw(st.integers(90, 110))
    attributes = {"group": group, "strides": numbers(1, 3), "dilations": dilations}
    attributes["pads"] = numbers(0, 3, 2 * rank)
    x = normal(batch, group * channels, *sizes)
    return x, normal(group * filters, channels, *kernel), attributes


@st.composite
def depthwise_convolutions(draw):
    """Along the last axis, where taps and positions are regrouped."""
    taps, stride, dilation, channels, more, before, after = (
        draw(st.integers(1, high)) for high in (16, 5, 5, 20, 40, 9, 9)
    )
    attributes = {"group": channels + 1, "strides": [1, stride], "dilations": [1, dilation]}
    attributes["pads"] = [1, before - 1, 0, after - 1]
    x = normal(2, channels + 1, 3, dilation * (taps - 1) + more)
    return x, normal(channels + 1, 1, 2, taps), attributes


def conv_model(w, opset=17, **attributes):
    return model([node("Conv", "x,w", name="conv", **attributes)], {"w": w}, opset=opset)


@settings(derandomize=True, deadline=None, max_examples=600, database=None)
@given(convolutions() | depthwise_convolutions())
def test_all_three_passes(case):
    x, w, attributes = case
    source = conv_model(w, **attributes)
    y = reference(source, {"x": x})[0]
    loaded = og.load(source)
    assert_close(loaded.run({"x": x})["y"], y)
    dy = normal(*y.shape, seed=1)
    gradients = loaded.vjp({"x": x}, {"y": dy}, wrt=["x", "w"])

    # Conv is linear in its weight, so <dW, V> = <dY, Conv(X, V)> for any V.
    v = normal(*w.shape, seed=2)
    terms = dy * reference(conv_model(v, **attributes), {"x": x})[0]
    assert abs(np.sum(gradients["w"] * v) - terms.sum()) <= 1e-5 * np.abs(terms).sum()

    # The data gradient is a stride-1 Conv of dY, spread out with zeros, with the flipped weights.
    rank, group = x.ndim - 2, attributes["group"]
    strides, pads = np.array(attributes["strides"]), np.reshape(attributes["pads"], (2, rank))
    spread = np.zeros((*dy.shape[:2], *((dy.shape[2:] - np.array(1)) * strides + 1)), np.float32)
    spread[(..., *(slice(None, None, s) for s in strides))] = dy
    flipped = np.flip(w, range(2, w.ndim)).reshape(group, -1, *w.shape[1:]).swapaxes(1, 2)
    flipped = flipped.reshape(x.shape[1], -1, *w.shape[2:])
    reach = (np.array(w.shape[2:]) - 1) * attributes["dilations"]
    rest = (x.shape[2:] + pads.sum(0) - reach - 1) % strides
    new_pads = [*(reach - pads[0]), *(reach - pads[1] + rest)]
    twin = conv_model(flipped, group=group, dilations=attributes["dilations"], pads=new_pads)
    assert_close(gradients["x"], og.load(twin).run({"x": spread})["y"])


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("opset", [1, 11, 22])
def test_automatic_pads(auto_pad, opset):
    x, w = normal(2, 3, 8, 9), normal(4, 3, 2, 4)
    oracle = reference(conv_model(w, auto_pad=auto_pad, strides=[3, 2]), {"x": x})[0]
    ours = og.load(conv_model(w, opset, auto_pad=auto_pad, strides=[3, 2])).run({"x": x})
    assert_close(ours["y"], oracle)


def test_float64():
    source = conv_model(normal(4, 1, 3).astype(float), group=2, pads=[1, 2])
    source.graph.input[0].type.tensor_type.elem_type = 11
    x = normal(2, 2, 7).astype(float)
    expected = ReferenceEvaluator(source).run(None, {"x": x})[0]
    assert_close(og.load(source).run({"x": x})["y"], expected, 1e-12)


def test_uneven_pads_between_transposes():
    nodes = [
        node("Transpose", "x", "a", perm=[0, 3, 1, 2]),
        node("Conv", "a,w", "b", strides=[2, 2], pads=[0, 0, 1, 1]),
        node("Transpose", "b", perm=[0, 2, 3, 1]),
    ]
    y = og.load(model(nodes, {"w": ones(1, 1, 3, 3)})).run({"x": ones(1, 4, 4, 1)})["y"]
    assert y.squeeze().tolist() == [[9, 6], [6, 4]]


def test_transposed():
    source = model([node("ConvTranspose", "x,w", strides=[2, 2])], {"w": ones(1, 1, 2, 2)})
    for gradient in gradients_of_sum(source, {"x": ones(1, 1, 2, 2)}, ["x", "w"]).values():
        assert_close(gradient, 4 * ones(1, 1, 2, 2))


def test_no_pooling_window_starts_in_the_padding():
    pool = node("MaxPool", "x", kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1)
    assert og.load(model([pool])).run({"x": ones(1, 1, 5)})["y"].shape == (1, 1, 2)


@pytest.mark.parametrize(
    ("weight", "attributes", "message"),
    [
        ((4, 8, 3, 3), {"group": 0}, "group is 0"),
        ((4, 8, 3, 3), {"group": 4}, r"8 / 4 = 2 input channels, but its shape is \[4, 8, 3, 3\]"),
        ((6, 2, 3, 3), {"group": 4}, "does not divide the 6 output channels"),
        ((3, 2, 3, 3), {"group": 3}, "does not divide the 8 input channels"),
        ((4, 8, 3, 3), {"kernel_shape": [3, 2]}, r"kernel_shape is \[3, 2\]"),
        ((4, 8, 7, 3), {}, "empty: spatial axis 0 has size 5 .* spans 7"),
        ((4, 8, 3, 3), {"strides": [0, 1]}, r"strides is \[0, 1\]"),
        ((4, 8, 3, 3), {"pads": [1, 1]}, "must have 4 numbers"),
        ((4, 8, 3, 3), {"auto_pad": "SAME"}, 'auto_pad is "SAME"'),
        ((4, 8, 3, 3), {"mystery": 1}, 'attribute "mystery" is not supported'),
        ((4, 8, 3), {}, "same rank"),
    ],
)
def test_refusals(weight, attributes, message):
    with pytest.raises(og.Error, match=rf'node "conv" \(Conv\): .*{message}'):
        og.load(conv_model(ones(*weight), **attributes)).run({"x": ones(1, 8, 5, 5)})


def test_options_for_a_model_and_for_a_node():
    # Sums of small integers are exact, unless Winograd's algorithm transforms them.
    x, w = np.round(normal(4, 32, 12, 12)), np.round(normal(32, 32, 3, 3))

    def is_direct(options=None, **attributes):
        source = model([node("Conv", "x,w", **attributes)], {"w": w})
        y = og.load(source, device="cpu", conv=options).run({"x": x})["y"]
        assert_close(y, reference(model([node("Conv", "x,w")], {"w": w}), {"x": x})[0])
        return (y == np.round(y)).all()

    assert not is_direct()
    assert is_direct({"algorithm": "direct", "partials": "half"})
    assert is_direct(__algorithm="direct", __partials_type="half", __ipu_number=1)
    assert not is_direct({"algorithm": "direct"}, __algorithm="auto")
    for options in ({"algorithm": "fft"}, {"partials": "double"}, {"speed": "high"}):
        with pytest.raises(og.Error, match=r"conv option .*(fft|double|speed)"):
            is_direct(options)
    with pytest.raises(og.Error, match=r'\(Conv\): __partials_type: .*"quarter"'):
        is_direct(__partials_type="quarter")


@pytest.mark.parametrize(
    ("stride", "dilation", "pads"), [(1, 1, [0, 0]), (2, 1, [1, 0]), (3, 2, [0, 2]), (2, 1, [4, 5])]
)
def test_the_data_gradient_is_a_convolution_with_flipped_weights(stride, dilation, pads):
    length, extent = 11, dilation * 2 + 1
    x, w = normal(2, 4, length), normal(6, 2, 3)
    shared = {"group": 2, "dilations": [dilation]}
    forward = og.load(model([node("Conv", "x,w", strides=[stride], pads=pads, **shared)], {"w": w}))
    seed = normal(*forward.run({"x": x})["y"].shape)
    spread = np.zeros((2, 6, (seed.shape[2] - 1) * stride + 1), np.float32)
    spread[..., ::stride] = seed
    rest = (length + sum(pads) - extent) % stride
    around = np.array([0, 0, extent - 1 - pads[0], 0, 0, extent - 1 - pads[1] + rest])
    nodes = [
        node("Pad", "x,pads", "padded"),
        graphcore("ConvFlipWeights", "w", "flipped", group=2, groupReshape=1),
        node("Conv", "padded,flipped", **shared),
    ]
    wanted = og.load(model(nodes, {"w": w, "pads": around})).run({"x": spread})["y"]
    assert_close(forward.vjp({"x": x}, {"y": seed}, wrt=["x"])["x"], wanted)
