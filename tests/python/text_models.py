"""Tiny transformers in folders as optimum lays them out, with one token for each character."""

import json
import re
import string
from pathlib import Path

import numpy as np
import onnx
from support import ints, model, node, normal, reference

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<user>", "<bot>", "<end>"]
TOKENS = [*SPECIAL, *string.ascii_lowercase, *string.digits, *" .,?!\n"]
PAD, START, EOS, _, USER, BOT, END = range(len(SPECIAL))
WIDTH = 32
TEMPLATE = (
    "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}"
    "{{ m.content | trim }}<end>\n{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
IDS = (np.int64, ["batch", "length"])
MASK = (np.int64, ["batch", "total"])


def ids_of(text):
    return [TOKENS.index(each) for each in re.findall("<[/a-z]+>|.", text, re.DOTALL)]


def write_json(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(value))


def write_rows(rows, path="rows.jsonl"):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}


def side_files(folder, *, brackets=False, template=None, **config):
    """With `brackets`, a text is put between <s> and </s>."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": t, "special": True, **flags} for i, t in enumerate(SPECIAL)]
    vocabulary = {token: i for i, token in enumerate(TOKENS)}
    around = {"type": "BertProcessing", "cls": ["<s>", START], "sep": ["</s>", EOS]}
    tokenizer = {
        "added_tokens": added,
        "post_processor": around if brackets else None,
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "<unk>"},
    }
    settings = {"pad_token": "<pad>", "eos_token": "</s>", "chat_template": template}
    write_json(f"{folder}/tokenizer.json", tokenizer)
    write_json(f"{folder}/tokenizer_config.json", settings)
    write_json(f"{folder}/config.json", {"max_position_embeddings": 128, **config})


class Builder:
    """A weight's values follow from its role, but each graph names it in its own way."""

    def __init__(self, suffix=""):
        self.nodes, self.weights, self.suffix = [], {}, suffix
        self.inputs, self.outputs = {}, {}

    def op(self, kind, *inputs, to_name=None, **attributes):
        names = [x if isinstance(x, str) else self.stored(np.asarray(x)) for x in inputs]
        result = to_name or f"t{len(self.nodes)}"
        self.nodes.append(node(kind, ",".join(names), result, **attributes))
        return result

    def stored(self, array, name=None):
        name = name or f"c{len(self.weights)}"
        self.weights[name] = array
        return name

    def weight(self, role, *shape, transposed=False):
        values = normal(*shape, seed=sum(role.encode())) / np.float32(WIDTH**0.5)
        return self.stored(values.T.copy() if transposed else values, role + self.suffix)

    def linear(self, x, role, before=WIDTH, after=WIDTH):
        return self.op("MatMul", x, self.weight(role, before, after), name=f"/{role}/MatMul")

    def length(self, x, axis):
        return self.op("Gather", self.op("Shape", x), np.int64(axis))

    def count_to(self, end, start=None):
        return self.op("Range", start or np.int64(0), end, np.int64(1))

    def embed(self, positions=None):
        self.inputs["input_ids"] = IDS
        tokens = self.op("Gather", self.weight("table", len(TOKENS), WIDTH), "input_ids")
        positions = positions or self.count_to(self.length("input_ids", 1))
        return self.op("Add", tokens, self.op("Gather", self.weight("at", 128, WIDTH), positions))

    def attend(self, x, role, *, mask=None, source=None, causal=False, past=False, present=False):
        """A cache is called `role`. With a `past` of the encoder, `source` is not read."""
        both = []
        for part in "key", "value":
            old, new = f"past_key_values.{role}.{part}", f"present.{role}.{part}"
            if past:
                self.inputs[old] = ["batch", 1, "past", WIDTH]
            if past and source:
                both.append(old)
                continue
            own = self.op("Unsqueeze", self.linear(source or x, f"{role}.{part}_proj"), ints(1))
            both.append(self.op("Concat", *[old] * past, own, axis=2, to_name=new))
            if present:
                self.outputs[new] = ["batch", 1, "total", WIDTH]
        query = self.op("Unsqueeze", self.linear(x, f"{role}.q_proj"), ints(1))
        scores = self.op("MatMul", query, self.op("Transpose", both[0], perm=[0, 1, 3, 2]))
        if mask:
            self.inputs[mask] = MASK
            seen = self.op("Unsqueeze", self.op("Cast", mask, to=9), ints(1, 2))
            scores = self.op("Where", seen, scores, np.float32(-1e9))
        if causal:
            total = self.length(both[0], 2)
            rows = self.count_to(total, self.op("Sub", total, self.length(x, 1)))
            seen = self.op("LessOrEqual", self.count_to(total), self.op("Unsqueeze", rows, ints(1)))
            scores = self.op("Where", seen, scores, np.float32(-1e9))
        mixed = self.op("MatMul", self.op("Softmax", scores), both[1])
        return self.op("Add", x, self.op("Squeeze", mixed, ints(1)))

    def feed_forward(self, x, role, name=None):
        hidden = self.op("Relu", self.linear(x, f"{role}.up", after=4 * WIDTH))
        total = self.op("Add", x, self.linear(hidden, f"{role}.down", before=4 * WIDTH))
        scale = self.stored(1 + normal(WIDTH, seed=sum(role.encode())) / 9, f"{role}.norm")
        return self.op("LayerNormalization", total, scale, to_name=name)

    def logits(self, x):
        """Through a transposed copy of the embedding."""
        copy = normal(len(TOKENS), WIDTH, seed=sum(b"table")).T / np.float32(WIDTH**0.5)
        self.op("MatMul", x, self.stored(copy.copy(), "head" + self.suffix), to_name="logits")
        self.outputs = {"logits": ["batch", "length", len(TOKENS)], **self.outputs}

    def save(self, path, data=None):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        source = model(self.nodes, self.weights, inputs=self.inputs, outputs=self.outputs)
        onnx.save(source, path, save_as_external_data=bool(data), location=data)


def language_model(folder="lm", *, cache=True, causal=True, template=TEMPLATE):
    net = Builder()
    x = net.embed("position_ids")
    net.inputs["position_ids"] = IDS
    x = net.attend(x, "0", mask="attention_mask", causal=causal, past=cache, present=cache)
    net.logits(net.feed_forward(x, "mlp"))
    net.save(f"{folder}/onnx/model.onnx", "model.onnx_data")
    side_files(folder, template=template)
    return folder


def encoder_graph(path, *, type_ids):
    net = Builder()
    x = net.embed()
    if type_ids:
        net.inputs["token_type_ids"] = IDS
        x = net.op("Add", x, net.op("Gather", net.weight("kinds", 2, WIDTH), "token_type_ids"))
    net.feed_forward(net.attend(x, "self", mask="attention_mask"), "ffn", "last_hidden_state")
    net.outputs["last_hidden_state"] = ["batch", "length", WIDTH]
    net.save(path)


def encoder(folder="bert"):
    encoder_graph(f"{folder}/model.onnx", type_ids=True)
    side_files(folder, brackets=True, architectures=["TinyModel"])
    return folder


def encoder_decoder(folder="t5"):
    encoder_graph(f"{folder}/encoder_model.onnx", type_ids=False)
    for name, past in ("decoder_model", False), ("decoder_with_past_model", True):
        net = Builder("_" + name)
        net.inputs["input_ids"] = IDS
        x = net.op("Gather", net.weight("table", len(TOKENS), WIDTH), "input_ids")
        x = net.attend(x, "0.decoder", causal=True, past=past, present=True)
        if not past:
            net.inputs["encoder_hidden_states"] = ["batch", "total", WIDTH]
        mask, source = "encoder_attention_mask", "encoder_hidden_states"
        x = net.attend(x, "0.encoder", mask=mask, source=source, past=past, present=True)
        net.logits(net.feed_forward(x, "mlp"))
        net.save(f"{folder}/{name}.onnx")
    side_files(folder, brackets=True, decoder_start_token_id=PAD)
    return folder


def runtime_outputs(path, ids, **more):
    """ONNX Runtime on one sample, with empty caches unless they are given."""
    row = ints(*ids)[None]
    usual = {"input_ids": row, "attention_mask": 0 * row + 1, "token_type_ids": 0 * row}
    usual |= {"position_ids": np.arange(len(ids))[None], **more}
    empty = np.zeros((1, 1, 0, WIDTH), np.float32)
    graph = onnx.load(path, load_external_data=False).graph
    results = reference(path, {each.name: usual.get(each.name, empty) for each in graph.input})
    return dict(zip([each.name for each in graph.output], results, strict=True))


def token_losses(logits, targets):
    logits = np.float64(logits)
    return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(targets)), targets]
