"""Which pixels decide a classifier's answer: saliency.py MODEL DATA OUTPUT.png

It explains the first sample of the data, for a model that takes images with channels first.
"""

import sys

import numpy as np
from PIL import Image

import onnxgrad as og


def main(source: str, data: str, output: str) -> None:
    model = og.load(source)
    image, scores = model.inputs[0].name, model.outputs[0].name
    batch = next(model.read(data, batch_size=1))
    found = model.run(batch)[scores]
    best = int(found.argmax())
    chosen = np.zeros_like(found)
    chosen.flat[best] = 1
    saliency = np.abs(model.vjp(batch, {scores: chosen}, wrt=[image])[image][0]).max(axis=0)
    Image.fromarray((255 * saliency / (saliency.max() or 1)).round().astype(np.uint8)).save(output)
    print(f"{output} shows what speaks for or against class {best}")


if __name__ == "__main__":
    main(*sys.argv[1:])
