"""Keras models from tf2onnx, against TensorFlow's outputs and gradients."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf2onnx
from keras import layers

import onnxgrad as og


def convolutional():
    x = keras.Input((15, 15, 3))
    a = layers.Conv2D(8, 3, strides=2, padding="same", activation="relu")(x)
    b = layers.SeparableConv2D(8, 3, padding="same", activation="swish")(a)
    y = layers.UpSampling2D(interpolation="bilinear")(layers.MaxPooling2D()(a + b))
    y = layers.GlobalAveragePooling2D()(layers.Conv2DTranspose(6, 3, strides=2)(y))
    return keras.Model(x, layers.Dense(4, activation="softmax")(y))


def recurrent():
    x = keras.Input((5, 6))
    y = layers.Bidirectional(layers.LSTM(7, return_sequences=True))(x)
    y = layers.LayerNormalization()(y + layers.MultiHeadAttention(2, 4)(y, y))
    return keras.Model(x, layers.Dense(4, activation="softmax")(layers.GRU(3)(y)))


@pytest.mark.parametrize("make", [convolutional, recurrent])
def test_outputs_and_gradients(make):
    keras.utils.set_random_seed(0)
    generator = np.random.default_rng(0)
    network = make()
    network.set_weights([w + generator.normal(0, 0.1, w.shape) for w in network.get_weights()])
    shape = network.input_shape
    signature = [tf.TensorSpec(shape, name="x")]
    source = tf2onnx.convert.from_function(tf.function(lambda x: network(x)), signature, opset=17)[
        0
    ]
    x = tf.constant(generator.standard_normal((3, *shape[1:])), tf.float32)
    labels = np.array([0, 3, 1])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = network(x)
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, y))
    dx, *wanted = tape.gradient(loss, [x, *network.trainable_variables])

    loaded = og.load(source)
    [(name, found)] = loaded.run({"x": x.numpy()}).items()
    np.testing.assert_allclose(found, y, atol=1e-5)
    dy = -np.eye(4)[labels] / found / len(labels)
    np.testing.assert_allclose(
        loaded.vjp({"x": x.numpy()}, {name: dy}, wrt=["x"])["x"], dx, atol=1e-5
    )
    gradients = og.Trainer(loaded).gradients({"x": x.numpy(), "labels": labels})
    # The converter renames and rearranges weights, so each element is found by its value.
    ours = {
        value: slope
        for key, each in gradients.items()
        for value, slope in zip(loaded.parameters[key].flat, each.flat, strict=True)
        if value != 0
    }
    theirs = {
        value: slope
        for weight, each in zip(network.trainable_variables, wanted, strict=True)
        for value, slope in zip(weight.numpy().flat, each.numpy().flat, strict=True)
    }
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose([ours[key] for key in theirs], list(theirs.values()), atol=1e-5)
