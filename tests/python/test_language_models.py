"""Chats, completions and documents, `generate`, and folders in and out."""

import ctypes
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from support import assert_close, assert_same_state, build_folder, call, ints
from text_models import (
    END,
    EOS,
    PAD,
    TEMPLATE,
    TOKENS,
    chat,
    encoder,
    encoder_decoder,
    ids_of,
    language_model,
    runtime_outputs,
    token_losses,
    write_rows,
)

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")
ANSWERS = {"cat?": "meow", "dog?": "woof woof", "a cow?": "moo"}
CHATS = [chat(*pair) for pair in ANSWERS.items()]


def learned(folder, rows, **options):
    """For each row, the text that the loss covers."""
    data = og.Dataset(write_rows(rows), **options)
    labels = next(og.load(folder).read(data, labels="labels"))["labels"]
    return ["".join(TOKENS[each] for each in row if each >= 0) for row in labels]


def runtime_reply(path, prompt, count):
    ids = ids_of(prompt)
    for _ in range(count):
        ids.append(int(runtime_outputs(path, ids)["logits"][0, -1].argmax()))
        if ids[-1] in (END, EOS):
            break
    return "".join(TOKENS[each] for each in ids[len(ids_of(prompt)) :] if each > END)


def files_in(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


def test_the_loss_is_the_mean_over_the_assistants_tokens():
    path = f"{language_model()}/onnx/model.onnx"
    losses = []
    for question, answer in ANSWERS.items():
        ids = ids_of(f"<user>{question}<end>\n<bot>{answer}<end>")
        all_losses = token_losses(runtime_outputs(path, ids[:-1])["logits"][0], ids[1:])
        losses += list(all_losses[-len(answer) - 1 :])
    found = json.loads(call(f"eval lm --data {write_rows(CHATS)} --json").stdout)
    assert found["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert found["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


LAST_ONLY = "{% if loop.last and m.role == 'assistant' %}hm.{% endif %}{{ m.content"


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (TEMPLATE, chat("a", " b ", "b", "a b"), "b<end>a b<end>"),
        (TEMPLATE, chat("a", "", "unanswered"), "<end>"),
        (TEMPLATE, {"prompt": "a", "completion": "bc"}, "bc<end>"),
        (TEMPLATE, {"prompt": chat("a", "b", "c")["messages"], "completion": "d"}, "d<end>"),
        (TEMPLATE, {"text": "abc"}, "bc</s>"),
        # As with a block of reasoning, earlier turns are rendered in another way than the last.
        (TEMPLATE.replace("{{ m.content", LAST_ONLY), chat(*"abcd"), "b<end>hm.d<end>"),
        (TEMPLATE.replace("<end>", "."), chat("a", "b"), "b.\n</s>"),
        (None, {"prompt": "a ", "completion": "bc"}, "bc</s>"),
    ],
)
def test_what_the_loss_covers(template, row, expected):
    assert learned(language_model(template=template), [row]) == [expected]


def test_other_keys_and_cut_samples():
    rows = [{"q": "a", "r": "bcdefg"}, {"q": "far too long", "r": "b"}]
    assert learned(language_model(), rows, text=["q", "r"], max_length=8) == ["bcd"]
    said = call("train lm --data rows.jsonl --text q r --max-length 8 -o out").stderr
    assert "1 were cut" in said
    assert "skipping line 2: its answer starts after the --max-length of 8" in said


def test_each_token_of_a_document_is_learned_once():
    text = "one line.\nand another, of more words.\n" * 3
    Path("book.txt").write_text(text, newline="\r\n")
    batch = next(og.load(language_model()).read(og.Dataset("book.txt", max_length=9), labels="y"))
    assert batch["y"][batch["y"] >= 0].tolist() == ids_of(text[1:] + "</s>")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "it is not valid JSON"),
        ("[1]", "each row must be a JSON object"),
        ('{"text": "a"}', '"messages" is missing'),
        ('{"messages": "a"}', '"messages" must be a list'),
        ('{"messages": [{"from": "gpt"}]}', 'message 1 has no "role"'),
        (json.dumps(chat("a", None)), "message 2 has no text"),
        (json.dumps(chat("a")), 'no message has the role "assistant"'),
        ("[" * 999, "its JSON nests more than 64"),
    ],
)
def test_the_first_bad_row_is_named(line, cause):
    good = json.dumps(CHATS[0]) + "\n"
    Path("rows.jsonl").write_text(good * 70 + f"\n{line}\n" + good * 70 + "{\n")
    said = call(f"train {language_model()} --data rows.jsonl -o out", 1).stderr
    assert f"rows.jsonl: line 72: {cause}" in said
    assert not Path("out").exists()


def test_models_and_data_that_do_not_fit():
    for line, cause in [
        (f"{language_model('bert_mlm', cache=False, causal=False)}", "sees later tokens"),
        (f"{language_model('base', template=None)}", "no chat template"),
        (f"{language_model('odd', template='{% include 1 %}')}", "include"),
        (f"{language_model()} --task embedding", "does not suit"),
        ("lm --max-length 200", "at most 128 tokens"),
        ("lm --loss cross_entropy --shift 1", "needs no shift"),
    ]:
        assert cause in call(f"train {line} --data {write_rows(CHATS)} -o out", 1).stderr
    refusal = call(f"train lm --data {write_rows(CHATS)} --memory-limit 1 -o out", 1).stderr
    assert "memory_limit is too low" in refusal
    assert "labels" not in refusal
    labelled = write_rows([{"text": "ab", "label": 1}])
    assert "--task language-model" in call(f"eval lm --data {labelled}", 1).stderr
    call(f"eval lm --data {labelled} --task language-model")
    other = write_rows([{"conversations": [{"from": "gpt"}], "id": "a"}], "other.jsonl")
    assert "--text" in call(f"eval lm --data {other}", 1).stderr
    assert "cannot generate" in call(f"generate {encoder()} --prompt a", 1).stderr
    Path("lm/tokenizer.json").unlink()
    assert "needs a tokenizer.json" in call(f"eval lm --data {labelled}", 1).stderr


def test_one_command_teaches_new_answers():
    data = write_rows(CHATS * 100)
    said = call(f"train {language_model()} --data {data} --epochs 5 -o tuned").stderr
    assert "tokens/s" in said
    assert files_in("tuned") == files_in("lm")
    for question, answer in ANSWERS.items():
        assert runtime_reply("tuned/onnx/model.onnx", f"<user>{question}<end>\n<bot>", 20) == answer
    assert call("generate tuned --prompt dog?").stdout == "woof woof\n"
    assert [row["value"] for row in og.load("tuned").predict(write_rows(CHATS))] == [
        *ANSWERS.values()
    ]


@pytest.mark.parametrize("cache", [True, False])
def test_generate_equals_a_loop_in_onnx_runtime(cache):
    """The reply is long enough for the padded cache to grow."""
    loaded = og.load(language_model(cache=cache, template=None))
    for name in "table", "head":  # So that no special token ends it.
        values = loaded.parameters[name].copy()
        (values if name == "table" else values.T)[: END + 1] = 0
        loaded.parameters[name] = values
    loaded.save("long")
    pieces = []
    reply = loaded.generate("some words", max_tokens=90, on_text=pieces.append)
    assert reply == "".join(pieces) == runtime_reply("long/onnx/model.onnx", "some words", 90)
    assert len(reply) == 90
    assert len(loaded.generate("a" * 120)) == 9  # It has 128 positions.


def test_sampling_follows_the_probabilities():
    loaded = og.load(language_model(template=None))
    logits = runtime_outputs("lm/onnx/model.onnx", ids_of("ab"))["logits"][0, -1]
    best = np.argsort(-logits)[:3]
    expected = np.exp(logits[best] / 2) / np.exp(logits[best] / 2).sum()
    texts = [TOKENS[each] * int(each > END) for each in best]
    options = {"max_tokens": 1, "temperature": 2}
    drawn = [loaded.generate("ab", top_k=3, seed=seed, **options) for seed in range(400)]
    assert set(drawn) == set(texts)
    assert drawn.count(texts[0]) / 400 == pytest.approx(expected[0], abs=0.08)
    assert {loaded.generate("ab", top_p=1e-3, seed=s, **options) for s in range(9)} == {texts[0]}


def test_the_c_interface_generates_and_predicts():
    c = ctypes.CDLL(build_folder() / "libonnxgrad.so")
    c.onnxgrad_bytes_data.restype, c.onnxgrad_bytes_size.restype = ctypes.c_void_p, ctypes.c_size_t

    def made(name, *arguments):
        handle = ctypes.c_void_p()
        assert not getattr(c, f"onnxgrad_{name}")(*arguments, ctypes.byref(handle))
        return handle

    def text_of(handle):
        return ctypes.string_at(c.onnxgrad_bytes_data(handle), c.onnxgrad_bytes_size(handle))

    loaded, options = made("model_load", language_model().encode(), None), made("options_create")
    chosen = {"max_tokens": 9, "temperature": 3, "seed": 5}
    for key, value in chosen.items():
        assert not c.onnxgrad_options_set(options, key.encode(), str(value).encode())
    reply = text_of(made("model_generate", loaded, b"ab", options, None, None))
    assert reply.decode() == og.load("lm").generate("ab", **chosen) != ""
    data = made("data_from_path", write_rows(CHATS).encode(), None)
    lines = text_of(made("model_predict", loaded, data, None)).splitlines()
    assert [json.loads(line) for line in lines] == og.load("lm").predict("rows.jsonl")


@pytest.mark.parametrize("alphabet", ["a", "abcde"])
def test_batches_have_few_shapes_and_little_padding(alphabet, monkeypatch, tmp_path):
    lengths = np.random.default_rng(0).integers(2, 120, 400)
    trainer = og.Trainer(og.load(language_model()))
    letters = np.random.default_rng(1).choice(list(alphabet), (400, 120))
    data = write_rows([{"text": "".join(row[:n])} for row, n in zip(letters, lengths, strict=True)])
    call_line = f"train lm --data {data} --batch-size 8 --epochs 2 -o out"
    monkeypatch.setenv("ONNXGRAD_DUMP", "dump")
    call(call_line)
    assert len(list(tmp_path.glob("dump/*autodiff*"))) <= 8
    padded = sum(batch["input_ids"].size for batch in trainer.model.read(data, batch_size=1))
    assert padded < 1.15 * lengths.sum()


def test_lists_of_unequal_lengths():
    rows = [ids_of("abc"), ids_of("defgh")]
    path = f"{language_model()}/onnx/model.onnx"
    losses = [token_losses(runtime_outputs(path, r[:-1])["logits"][0], r[1:]) for r in rows]
    found = og.Trainer(og.load("lm")).evaluate({"input_ids": rows})["loss"]
    assert found == pytest.approx(np.concatenate(losses).mean(), rel=1e-5)


def test_a_lora_checkpoint_holds_only_the_adapters():
    data = write_rows(CHATS * 8)

    def new():
        return og.Trainer(og.load("lm"), lora=og.LoRA(targets=["q_proj", "mlp.up"]))

    language_model()
    whole, resumed = new(), new()
    assert sorted({name.split(".lora")[0] for name in whole.trainable}) == ["0.q_proj", "mlp.up"]
    whole.fit(data, progress=False)
    whole.save("run.safetensors")
    stored = safetensors.numpy.load_file("run.safetensors")
    assert {name for name in stored if "/" not in name} == set(whole.trainable)
    resumed.restore("run.safetensors")
    for trainer in whole, resumed:
        trainer.fit(data, progress=False)
    assert_same_state(whole.model.state, resumed.model.state)

    changed = new()
    changed.model.parameters["mlp.down"] = 2 * changed.model.parameters["mlp.down"]
    with pytest.raises(og.Error, match=r'trained over another "mlp\.down"'):
        changed.restore("run.safetensors")
    changed.save("changed.safetensors")  # A frozen weight that is not the file's goes along.
    resumed.restore("changed.safetensors")
    assert_same_state(changed.model.state, resumed.model.state)


def test_a_lora_run_over_its_own_folder_can_go_on():
    line = f"train {language_model()} --data {write_rows(CHATS)} --lora --lr 0.01"
    call(f"{line} --epochs 3 -o whole")
    for epochs in 1, 3:
        call(f"{line} --epochs {epochs} --checkpoint run.safetensors --resume -o lm")
    assert_same_state(og.load("lm").state, og.load("whole").state)


@pytest.mark.parametrize("merges", [True, False])
def test_an_export_over_the_model_keeps_its_checkpoint_whole(merges):
    trainer = og.Trainer(og.load(language_model()), lora=og.LoRA())
    trainer.fit(write_rows(CHATS), epochs=3, checkpoint="run.safetensors", progress=False)
    if merges:
        trainer.export("lm")
    else:
        before = trainer.model.parameters["head"]
        trainer.model.save("lm")
        changed = og.load("lm")
        changed.parameters["head"] = before + 1
        changed.save("lm")
    resumed = og.Trainer(og.load("lm"), lora=og.LoRA())
    resumed.restore("run.safetensors")
    assert_same_state(resumed.model.state, trainer.model.state)


def test_an_output_folder_loses_nothing():
    line = f"train {language_model()} --data {write_rows(CHATS)} -o"
    shutil.copy("lm/onnx/model.onnx", "lm/onnx/model_quantized.onnx")
    Path("lm/notes.txt").write_text("private")
    assert "model_quantized.onnx would keep weights" in call(f"{line} lm", 1).stderr
    call(f"{line} deep/tuned")
    call(f"{line} deep/tuned/")
    assert set(files_in("lm")) - set(files_in("deep/tuned")) == {
        "notes.txt",
        "onnx/model_quantized.onnx",
    }
    Path("mine").mkdir()
    Path("mine/config.json").write_text("{}")
    assert "config.json would be replaced" in call(f"{line} mine", 1).stderr
    assert "it is a file" in call(f"{line} rows.jsonl/", 1).stderr
    call(f"{line} one.onnx")
    onnx.checker.check_model("one.onnx")
    call("train lm/onnx/model_quantized.onnx --data rows.jsonl -o variant/")
    assert "onnx/model_quantized.onnx" in files_in("variant")
    assert "onnx/model.onnx" not in files_in("variant")
    call("generate variant --prompt a")


def test_links_into_a_cache_are_not_written_through():
    language_model()
    Path("blobs").mkdir()
    for number, name in enumerate(files_in("lm")):
        os.rename(f"lm/{name}", f"blobs/{number}")
        Path("lm", name).symlink_to(Path(f"blobs/{number}").absolute())
    before = [each.read_bytes() for each in sorted(Path("blobs").iterdir())]
    shutil.copytree("lm", "copy", symlinks=True)
    call(f"train lm --data {write_rows(CHATS)} -o copy")
    assert [each.read_bytes() for each in sorted(Path("blobs").iterdir())] == before
    assert files_in("copy") == files_in("lm")
    assert og.load("copy").to_bytes() != og.load("lm").to_bytes()


def encoder_inputs(folder, text):
    ids = ids_of(f"<s>{text}</s>")
    states = runtime_outputs(f"{folder}/encoder_model.onnx", ids)["last_hidden_state"]
    return {"encoder_hidden_states": states, "encoder_attention_mask": ints(*[1] * len(ids))[None]}


def test_an_encoder_and_its_decoder_are_one_model():
    folder, losses = encoder_decoder(), []
    for prompt, answer in ANSWERS.items():
        targets, given = ids_of(f"<s>{answer}</s>"), encoder_inputs(folder, prompt)
        outputs = runtime_outputs("t5/decoder_model.onnx", [PAD, *targets[:-1]], **given)
        losses += list(token_losses(outputs["logits"][0], targets))
    trainer = og.Trainer(og.load(folder))
    assert sum("table" in name or "head" in name for name in trainer.trainable) == 1
    data = write_rows([{"prompt": p, "completion": c} for p, c in ANSWERS.items()])
    assert trainer.evaluate(data)["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    arrays = {"input_ids": [ids_of(f"<s>{each}</s>") for each in ANSWERS]}
    for start in "", "<pad>":  # Labels may begin with the decoder's start token, as Whisper's do.
        arrays["labels"] = [ids_of(f"{start}<s>{each}</s>") for each in ANSWERS.values()]
        assert trainer.evaluate(arrays)["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    onnx.checker.check_model(trainer.model.to_bytes())
    assert "need a folder" in call(f"train t5 --data {data} -o one.onnx", 1).stderr


@pytest.mark.parametrize("flags", ["-o tuned", "--lora --lr 0.01 -o tuned", "-o t5"])
def test_each_twin_gets_the_new_weights(flags):
    answers = {"cat?": "me", "dog?": "wag"}
    data = write_rows([{"prompt": p, "completion": c} for p, c in answers.items()] * 100)
    call(f"train {encoder_decoder()} --data {data} --epochs 40 {flags}")
    folder = flags.split()[-1]
    assert files_in(folder) == files_in("t5")
    for prompt, answer in answers.items():
        given, ids = encoder_inputs(folder, prompt), [PAD]
        outputs = runtime_outputs(f"{folder}/decoder_model.onnx", ids, **given)
        while ids[-1] != EOS and len(ids) < 20:
            ids.append(outputs["logits"][0, -1].argmax())
            given |= {k.replace("present", "past_key_values"): v for k, v in outputs.items()}
            outputs = runtime_outputs(f"{folder}/decoder_with_past_model.onnx", ids[-1:], **given)
        assert ids == ids_of(f"<pad><s>{answer}</s>")
        whole = runtime_outputs(f"{folder}/decoder_model.onnx", ids, **given)
        assert_close(outputs["logits"][0, -1], whole["logits"][0, -1], 1e-4)
        assert og.load(folder).generate(prompt) == answer


def test_a_twin_from_another_export_is_refused_before_training():
    twin = onnx.load(f"{encoder_decoder()}/decoder_with_past_model.onnx")
    weight = next(each for each in twin.graph.initializer if "q_proj" in each.name)
    weight.raw_data = weight.raw_data[4:] + weight.raw_data[:4]
    onnx.save(twin, "t5/decoder_with_past_model.onnx")
    data = write_rows([{"prompt": "a", "completion": "b"}])
    said = call(f"train t5 --data {data} -o tuned", 1).stderr
    assert "matches none" in said
    assert "epoch" not in said
