"""Fine-tunes a sentence encoder, as it is published in ONNX, to tell topics apart.

    python finetune_minilm.py DIR

The file has no classifier, so the loss is computed here, and the trainer gets its gradient. Each
batch is as long as its longest text.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import fortunes
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxgrad as og

NAME, OUTPUT, SHARPNESS = "Xenova/all-MiniLM-L6-v2", "last_hidden_state", 2.0
Batch = dict[str, np.ndarray]


def batches(samples: fortunes.Samples) -> list[tuple[Batch, np.ndarray]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(64)
    samples = sorted(samples, key=lambda sample: len(sample[0]))
    made = []
    for first in range(0, len(samples), 16):
        texts, labels = zip(*samples[first : first + 16], strict=True)
        ids = np.array([each.ids for each in tokenizer.encode_batch(texts)])
        batch = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
        made.append((batch, np.array(labels)))
    return made


def shares_of(batch: Batch) -> np.ndarray:
    """Each token's share in the mean that is its text's embedding."""
    mask = batch["attention_mask"]
    return np.asarray(mask / mask.sum(1, keepdims=True))[..., None]


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    training, held_out = map(batches, fortunes.load())
    model = og.load(hf_hub_download(NAME, "onnx/model.onnx"))

    def embed(batch: Batch) -> np.ndarray:
        return np.asarray((model.run(batch)[OUTPUT] * shares_of(batch)).sum(1))

    # A text belongs to the topic whose mean embedding, before training, it is nearest to.
    topics = np.zeros((len(fortunes.TOPICS), 384))
    for batch, labels in training:
        np.add.at(topics, labels, embed(batch))
    topics = topics / np.linalg.norm(topics, axis=1, keepdims=True)

    def judge(embeddings: np.ndarray) -> np.ndarray:
        odds = np.exp(SHARPNESS * embeddings @ topics.T)
        return np.asarray(odds / odds.sum(1, keepdims=True))

    def report(when: str, encoder: Callable[[Batch], np.ndarray]) -> None:
        found = np.concatenate([judge(encoder(batch)) for batch, _ in held_out])
        truth = np.concatenate([labels for _, labels in held_out])
        loss = -np.log(found[np.arange(len(truth)), truth]).mean()
        print(f"{when}: held-out loss {loss:.3f}, accuracy {np.mean(found.argmax(1) == truth):.1%}")

    report("before", embed)
    trainer = og.Trainer(model, loss=None, optimizer=og.AdamW(lr=3e-5))
    for index in np.random.default_rng(0).permutation(2 * len(training)):
        batch, labels = training[index % len(training)]
        error = (judge(embed(batch)) - np.eye(len(topics))[labels]) / len(labels)
        gradient = SHARPNESS * (error @ topics)[:, None] * shares_of(batch)
        trainer.step(batch, output_gradients={OUTPUT: gradient})
    trainer.export(folder / "minilm.onnx")
    session = onnxruntime.InferenceSession(folder / "minilm.onnx")
    report("after, in ONNX Runtime", lambda b: (session.run(None, b)[0] * shares_of(b)).sum(1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
