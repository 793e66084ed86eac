"""Trains ONNX models.

model = onnxgrad.load("model.onnx")
trainer = onnxgrad.Trainer(model)
trainer.fit("train.npz", epochs=3)
trainer.export("tuned.onnx")
"""

from ._core import *  # noqa: F403
from ._core import __all__ as __all__
