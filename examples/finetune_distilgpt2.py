"""Exports a small language model, and fine-tunes it on fortune cookies.

python finetune_distilgpt2.py DIR
"""

import sys
from pathlib import Path

import fortunes
import numpy as np
import onnxruntime
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import onnxgrad as og

NAME, LENGTH = "distilbert/distilgpt2", 64


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits


def tokens(samples: fortunes.Samples, rows: int) -> dict[str, np.ndarray]:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    stream = [token for text, _ in samples for token in tokenizer.encode(text + "\n")]
    ids = np.array(stream[: rows * LENGTH]).reshape(rows, LENGTH)
    return {"ids": ids, "labels": ids}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    samples = fortunes.load()
    training, held_out = tokens(samples[0], 160), tokens(samples[1], 24)
    torch.onnx.export(
        Logits().eval(), (torch.tensor(training["ids"][:2]),), folder / "distilgpt2.onnx",
        dynamo=False, do_constant_folding=False, input_names=["ids"],
        dynamic_axes={"ids": {0: "batch", 1: "length"}},
    )  # fmt: skip
    model = og.load(folder / "distilgpt2.onnx")
    trainer = og.Trainer(model, loss=og.CrossEntropy(shift=1, axis=2), optimizer=og.AdamW(lr=5e-5))
    print(f"before: held-out loss {trainer.evaluate(held_out, batch_size=4)['loss']:.3f}")
    trainer.fit(training, batch_size=4)
    trainer.export(folder / "distilgpt2_tuned.onnx")
    session = onnxruntime.InferenceSession(folder / "distilgpt2_tuned.onnx")
    ids = torch.tensor(held_out["ids"])
    logits = torch.tensor(session.run(None, {"ids": held_out["ids"]})[0])
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    print(f"after, in ONNX Runtime: held-out loss {loss:.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
