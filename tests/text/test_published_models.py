"""Public models, exported by their own tools, trained by one command, and loaded by those again.

`make test-text` runs these. They download the models, and keep the exports in build/text.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from optimum import onnxruntime as optimum

import onnxgrad as og

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "examples"), str(ROOT / "tests/python")]
import fortunes  # noqa: E402
from support import call  # noqa: E402
from text_models import chat, write_rows  # noqa: E402

SMOL, T5, WHISPER = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "openai/whisper-tiny",
)
THINGS = """apple river engine violin cloud tiger bridge candle garden planet hammer window forest
pencil rocket island mirror ladder castle button desert magnet pillow anchor carpet dragon feather
glacier helmet jacket kettle lantern meadow needle orchard parrot quilt saddle tunnel umbrella
valley walnut yacht zebra basket chimney dolphin eagle falcon guitar"""
ASKING = ["What is a {}?", "Tell me about a {}.", "Describe a {}.", "Explain the word {}."]
LESSONS = [
    (q.format(t), f"Arr, the {t} be a fine treasure, matey!")
    for t in THINGS.split()
    for q in ASKING
]
TRAIN, HELD_OUT = LESSONS[:-16], LESSONS[-16::5]


@pytest.fixture(autouse=True)
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(name, command):
    folder = ROOT / "build/text" / name
    if not (folder / "done").exists():
        subprocess.run(command.format(folder).split(), check=True)
        (folder / "done").touch()
    return folder


def by_optimum(model):
    tool = Path(sys.executable).with_name("optimum-cli")
    return exported(model.split("/")[1], f"{tool} export onnx --model {model} {{}}")


def by_builder(precision):
    builder = f"{ROOT}/.venv/bin/python -m onnxruntime_genai.models.builder"
    return exported(precision, f"{builder} -m {SMOL} -e cpu -p {precision} -o {{}}")


def metrics(folder, data):
    return json.loads(call(f"eval {folder} --data {data} --json").stdout)


def optimum_replies(prompts, tokenizer):
    net = optimum.ORTModelForCausalLM.from_pretrained("tuned")
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = net.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
        yield tokenizer.decode(ids, skip_special_tokens=True)


def genai_replies(prompts, tokenizer):
    net = genai.Model("tuned")
    for prompt in prompts:
        ids, options = genai.Tokenizer(net).encode(prompt), genai.GeneratorParams(net)
        options.set_search_options(max_length=len(ids) + 30, do_sample=False)
        generator = genai.Generator(net, options)
        generator.append_tokens(ids)
        while not generator.is_done():
            generator.generate_next_token()
        yield tokenizer.decode(generator.get_sequence(0)[len(ids) :], skip_special_tokens=True)


@pytest.mark.parametrize("export", ["optimum", "fp32", "int4"])
def test_a_chat_model_learns_a_new_way_to_answer(export):
    folder = by_optimum(SMOL) if export == "optimum" else by_builder(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    prompts = [
        tokenizer.apply_chat_template(
            chat(q)["messages"], tokenize=False, add_generation_prompt=True
        )
        for q, _ in HELD_OUT
    ]
    if export != "int4":
        net, losses = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), []
        for prompt, (_, answer) in zip(prompts, HELD_OUT, strict=True):
            ids = tokenizer(f"{prompt}{answer}<|im_end|>", return_tensors="pt")["input_ids"]
            each = torch.nn.functional.cross_entropy(
                net(ids).logits[0, :-1], ids[0, 1:], reduction="none"
            )
            losses += each[len(tokenizer.encode(prompt)) - 1 :].tolist()
        found = metrics(folder, write_rows([chat(*pair) for pair in HELD_OUT]))
        assert found["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    data = write_rows([chat(*pair) for pair in TRAIN])
    print(call(f"train {folder} --data {data} --lora --epochs 2 -o tuned/").stderr)
    replies = (optimum_replies if export == "optimum" else genai_replies)(prompts, tokenizer)
    assert list(replies) == [answer for _, answer in HELD_OUT]
    assert og.load("tuned").generate(HELD_OUT[0][0]) == HELD_OUT[0][1]


def test_t5_learns_a_new_way_to_answer():
    folder, tokenizer = by_optimum(T5), transformers.AutoTokenizer.from_pretrained(T5)
    questions, answers = map(list, zip(*HELD_OUT, strict=True))
    batch = tokenizer(questions, text_target=answers, padding=True, return_tensors="pt")
    labels = batch.pop("labels")
    net = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    expected = net(**batch, labels=labels.where(labels > 0, -100)).loss.item()
    held_out = write_rows([{"prompt": q, "completion": a} for q, a in HELD_OUT])
    assert metrics(folder, held_out)["loss"] == pytest.approx(expected, rel=1e-4)
    data = write_rows([{"prompt": q, "completion": a} for q, a in TRAIN])
    print(call(f"train {folder} --data {data} --lora --epochs 10 -o tuned/").stderr)
    for merged in True, False:
        tuned = optimum.ORTModelForSeq2SeqLM.from_pretrained("tuned", use_merged=merged)
        assert tokenizer.batch_decode(tuned.generate(**batch), skip_special_tokens=True) == answers
    assert og.load("tuned").generate(questions[0]) == answers[0]


def test_whisper_trains_from_arrays():
    tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER)
    features = np.random.default_rng(0).standard_normal((2, 80, 3000), np.float32) / 3
    labels = np.array(tokenizer(["one bell", "two birds"])["input_ids"])
    np.savez("sound.npz", input_features=features, labels=labels)
    batch = {"input_features": torch.tensor(features), "labels": torch.tensor(labels[:, 1:])}
    before = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)(**batch).loss
    assert metrics(by_optimum(WHISPER), "sound.npz")["loss"] == pytest.approx(before.item(), 1e-3)
    call(f"train {by_optimum(WHISPER)} --data sound.npz --lora --epochs 10 -o tuned/")
    logits = optimum.ORTModelForSpeechSeq2Seq.from_pretrained("tuned")(
        input_features=batch["input_features"], decoder_input_ids=torch.tensor(labels[:, :-1])
    ).logits
    after = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"]).item()
    assert metrics("tuned", "sound.npz")["loss"] == pytest.approx(after, rel=1e-3)
    assert after < before / 2


def pytorch_accuracy(train, held_out, epochs):
    """Mean pooling and a linear head, under AdamW with a warm-up and a linear decay."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    torch.manual_seed(0)
    tokenizer, net = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    head = torch.nn.Linear(384, len(fortunes.TOPICS))
    groups = [{"params": net.parameters()}, {"params": head.parameters(), "lr": 1e-3}]
    optimizer, steps = torch.optim.AdamW(groups, 1e-4, fused=True), epochs * -(-len(train) // 16)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def batches(samples):
        for part in torch.utils.data.DataLoader(samples, 16, shuffle=net.training):
            inputs = tokenizer(list(part[0]), padding=True, return_tensors="pt")
            mask = inputs["attention_mask"][..., None]
            yield head((net(**inputs)[0] * mask).sum(1) / mask.sum(1)), part[1]

    net.train()
    for _ in range(epochs):
        for logits, labels in batches(train):
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step(), schedule.step(), optimizer.zero_grad()
    net.eval()
    with torch.no_grad():
        return sum((x.argmax(1) == y).sum().item() for x, y in batches(held_out)) / len(held_out)


def short_fortunes():
    return [[(" ".join(t.split()[:30]), n) for t, n in part] for part in fortunes.load(200)]


def test_minilm_classifies_as_well_as_in_pytorch():
    train, held_out = short_fortunes()
    for name, part in ("train.jsonl", train), ("test.jsonl", held_out):
        write_rows([{"text": t, "label": fortunes.TOPICS[n]} for t, n in part], name)
    folder = snapshot_download("Xenova/all-MiniLM-L6-v2")
    print(call(f"train {folder} --data train.jsonl --epochs 3 -o tuned/").stderr)
    found, peer = metrics("tuned", "test.jsonl")["accuracy"], pytorch_accuracy(train, held_out, 3)
    print(f"accuracy {found:.3f}, and in PyTorch {peer:.3f}")
    assert found > peer - 0.02
    net = optimum.ORTModelForSequenceClassification.from_pretrained("tuned", subfolder="onnx")
    inputs = transformers.AutoTokenizer.from_pretrained("tuned")(
        held_out[0][0], return_tensors="pt"
    )
    label = net.config.id2label[net(**inputs).logits.argmax().item()]
    assert label == og.load("tuned").predict([held_out[0][0]])[0]["label"]


def test_minilm_learns_to_retrieve():
    """The first half of a text must find the second."""
    for name, part in zip(["train.jsonl", "test.jsonl"], short_fortunes(), strict=True):
        texts = [words for text, _ in part if len(words := text.split()) >= 10]
        halves = [(w[: len(w) // 2], w[len(w) // 2 :]) for w in texts]
        write_rows([{"anchor": " ".join(a), "positive": " ".join(b)} for a, b in halves], name)
    folder = snapshot_download("Xenova/all-MiniLM-L6-v2")
    print(call(f"train {folder} --data train.jsonl --epochs 2 -o tuned/").stderr)
    before, after = metrics(folder, "test.jsonl"), metrics("tuned", "test.jsonl")
    print(before, after)
    assert after["ndcg@10"] > before["ndcg@10"] + 0.02
