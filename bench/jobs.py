"""Times whole jobs beside their peers, and prints Markdown tables.

    python jobs.py DIR [ROUNDS [train|frozen|generate|infer...]]

DIR has the exported workloads, and keeps the other models and the data. The sides take turns, and
each figure is the median of the rounds. The `onnxgrad` command must be on the PATH.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import onnxruntime_genai as genai
from compare import HERE, NAMES, output_of, print_head, print_row
from huggingface_hub import snapshot_download
from jobs_peer import DECODER, MAX_LENGTH

import onnxgrad as og

sys.path.append(str(HERE.parent / "examples"))
import fortunes

PROMPT, REPLY_TOKENS = "Write a long story about a dragon.", 128
Run = Callable[[], tuple[float, ...]]


def in_turns(rounds: int, *runs: Run) -> list[list[float]]:
    found = [[run() for run in runs] for _ in range(rounds)]
    return [
        [statistics.median(each) for each in zip(*own, strict=True)]
        for own in zip(*found, strict=True)
    ]


def seconds_of(work: Callable[[], object]) -> tuple[float]:
    begin = time.perf_counter()
    work()
    return (time.perf_counter() - begin,)


def decoder(folder: Path, precision: str) -> Path:
    target = folder / f"SmolLM2-{precision}"
    if not (target / "genai_config.json").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        public = ["-m", DECODER, "--extra_options", "hf_token=false"]
        output_of(
            *builder, *public, "-e", "cpu", "-p", precision, "-o", target, "-c", folder / "hub"
        )
    return target


def write_texts(folder: Path) -> None:
    samples = [(text, fortunes.TOPICS[topic]) for text, topic in fortunes.load(180)[0]]
    texts = [{"text": text, "label": topic} for text, topic in samples[:1052]]
    turns = [(f"Say something about {topic}.", text) for text, topic in samples[:128]]
    chats = [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": told}]}
        for asked, told in turns
    ]
    for name, rows in ("texts", texts), ("chats", chats):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def train(folder: Path, model: Path | str, data: str, flags: str) -> tuple[float, float]:
    """The seconds and the peak MiB of the whole command."""
    shutil.rmtree(folder / "tuned", ignore_errors=True)
    command = ["onnxgrad", "train", model, "--data", folder / data, *flags.split()]
    begin = time.perf_counter()
    # A child's peak starts at its parent's size, so `time` stands between.
    timed = ["/usr/bin/time", "-f", "%M", *command, "-o", f"{folder}/tuned/"]
    done = subprocess.run(list(map(str, timed)), capture_output=True, text=True, check=True)
    return time.perf_counter() - begin, int(done.stderr.split()[-1]) / 1024


def peer_epoch(job: str, data: Path) -> tuple[float, float]:
    found = json.loads(output_of(sys.executable, HERE / "jobs_peer.py", job, data).splitlines()[-1])
    return found["epoch_s"], found["peak_mib"]


def compare_training(folder: Path, rounds: int) -> None:
    write_texts(folder)
    common = f"--precision fp32 --epochs 1 --max-length {MAX_LENGTH}"
    encoder = snapshot_download("Xenova/all-MiniLM-L6-v2")
    on_chats = partial(train, folder, data="chats.jsonl", flags=f"{common} --lora --batch-size 4")
    classifier, classifier_peer, floats, nibbles, chat_peer = in_turns(
        rounds,
        partial(train, folder, encoder, "texts.jsonl", f"{common} --batch-size 32"),
        partial(peer_epoch, "classify", folder / "texts.jsonl"),
        partial(on_chats, decoder(folder, "fp32")),
        partial(on_chats, decoder(folder, "int4")),
        partial(peer_epoch, "chat", folder / "chats.jsonl"),
    )
    print_head(
        "one epoch", "command, s", "PyTorch's loop", "ratio", "peak, MiB", "PyTorch", "ratio"
    )
    for name, ours, peer in [
        ("MiniLM classifier", classifier, classifier_peer),
        ("SmolLM2 with LoRA", floats, chat_peer),
        ("the same over 4-bit weights", nibbles, chat_peer),
    ]:
        times = f"{ours[0]:.1f}", f"{peer[0]:.1f}", f"{peer[0] / ours[0]:.2f}"
        print_row(name, *times, f"{ours[1]:.0f}", f"{peer[1]:.0f}", f"{peer[1] / ours[1]:.2f}")


def compare_epochs(folder: Path, rounds: int) -> None:
    generator = np.random.default_rng(0)
    images = generator.random((512, 3, 224, 224), np.float32)
    labels = generator.integers(10, size=len(images))
    np.savez(folder / "images.npz", x=images, labels=labels)
    run = partial(train, folder, folder / "resnet18.onnx", "images.npz")
    flags = "--trainable fc.* --batch-size 32 --epochs"
    one, twenty = in_turns(rounds, partial(run, f"{flags} 1"), partial(run, f"{flags} 20"))
    print_head("frozen ResNet-18", "one epoch, s", "twenty", "ratio")
    print_row("512 images", f"{one[0]:.2f}", f"{twenty[0]:.2f}", f"{twenty[0] / one[0]:.2f}")


def genai_reply(model: genai.Model, ids: list[int]) -> None:
    options = genai.GeneratorParams(model)
    options.set_search_options(do_sample=False, max_length=len(ids) + REPLY_TOKENS)
    generator = genai.Generator(model, options)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    assert len(generator.get_sequence(0)) == len(ids) + REPLY_TOKENS


def compare_generation(folder: Path, rounds: int) -> None:
    print_head(f"generate {REPLY_TOKENS} tokens", "s", "onnxruntime-genai", "ratio")
    for precision in "fp32", "int4":
        path = decoder(folder, precision)
        model = og.load(path)
        chat = model.tokenizer.chat(
            [{"role": "user", "content": PROMPT}], add_generation_prompt=True
        )
        ours = partial(model.generate, PROMPT, max_tokens=REPLY_TOKENS)
        peer = partial(genai_reply, genai.Model(str(path)), model.tokenizer.encode(chat))
        assert len(model.tokenizer.encode(ours())) >= REPLY_TOKENS
        (own,), (other,) = in_turns(rounds, partial(seconds_of, ours), partial(seconds_of, peer))
        print_row(f"SmolLM2, {precision}", f"{own:.2f}", f"{other:.2f}", f"{other / own:.2f}")


def usual_seconds(work: Callable[[], object]) -> tuple[float]:
    time.sleep(0.2)  # The other side's threads spin for a while.
    times = [seconds_of(work)[0]]
    while len(times) < 5 or sum(times) < 0.3:
        times += seconds_of(work)
    return (statistics.median(times),)


def compare_inference(folder: Path, rounds: int) -> None:
    print_head("batch 1", "ms", "ONNX Runtime", "ratio")
    options, ratios = onnxruntime.SessionOptions(), []
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.log_severity_level = 3
    for name in NAMES:
        model = og.load(folder / f"{name}.onnx")
        exported = folder / "exported.onnx"
        og.Trainer(model).export(exported)
        arrays = np.load(folder / f"{name}.npz")
        sample = {each.name: arrays[each.name][:1] for each in model.inputs}
        ours = partial(og.load(exported).run, sample)
        peer = partial(onnxruntime.InferenceSession(exported, options).run, None, sample)
        (own,), (other,) = in_turns(
            rounds, partial(usual_seconds, ours), partial(usual_seconds, peer)
        )
        ratios.append(other / own)
        print_row(name, f"{1e3 * own:.3g}", f"{1e3 * other:.3g}", f"{ratios[-1]:.2f}")
    print_row("geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}")


PARTS = {
    "train": compare_training,
    "frozen": compare_epochs,
    "generate": compare_generation,
    "infer": compare_inference,
}

if __name__ == "__main__":
    for part in sys.argv[3:] or PARTS:
        PARTS[part](Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 3)
        print()
