"""Writes the files that each fuzz target starts from, in subfolders of the given folder."""

import base64
import io
import json
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from PIL import Image


def models():
    """ONNX's node tests, with their inputs as initializers, so that those are varied too."""
    warnings.simplefilter("ignore")
    for case in load_model_tests(kind="node"):
        if case.model is None:
            continue
        graph = case.model.graph
        for info, value in zip(list(graph.input), case.data_sets[0][0], strict=False):
            is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OU"
            if is_array or isinstance(value, onnx.TensorProto):
                graph.initializer.append(numpy_helper.from_array(value) if is_array else value)
                graph.initializer[-1].name = info.name
                graph.input.remove(info)
        if case.model.ByteSize() < 3000:
            yield case.model.SerializeToString()


EXTREMES = [
    0,
    1,
    -1,
    2,
    3,
    -2,
    7,
    64,
    2**20,
    2**31 - 1,
    -(2**31),
    2**32,
    2**62,
    2**63 - 1,
    -(2**63),
]
FRACTIONS = [0, -1, 0.5, 1e-30, 1e30, 3e9, np.inf, -np.inf, np.nan]


def change_attribute(entry, pick):
    if entry.type == entry.INTS and pick([0, 1, 1]) and entry.ints:
        entry.ints[pick(range(len(entry.ints)))] = pick(EXTREMES)
    elif entry.type == entry.INTS:
        entry.ints[:] = pick([entry.ints[1:], [*entry.ints, 1], [pick(EXTREMES)] * len(entry.ints)])
    elif entry.type == entry.INT:
        entry.i = pick(EXTREMES)
    elif entry.type == entry.FLOAT:
        entry.f = pick(FRACTIONS)
    elif entry.type == entry.FLOATS:
        entry.floats[:] = [*entry.floats[1:], pick(FRACTIONS)][: pick([1, 99])]


def change_tensor(tensor, pick):
    x = numpy_helper.to_array(tensor).copy()
    shape = list(x.shape)
    if x.size and pick([0, 1]):
        x.flat[pick(range(x.size))] = np.array(
            pick(FRACTIONS if x.dtype.kind == "f" else EXTREMES)
        ).astype(x.dtype)
    elif shape and pick([0, 1]):
        shape[pick(range(x.ndim))] = pick([0, 0, 1, 2, 5])
    else:
        shape = pick([shape[1:], shape[:-1], [*shape, 1], [], shape])
        x = x.astype(pick([x.dtype, x.dtype, np.int64, np.float64, np.float16, bool]))
    tensor.CopyFrom(numpy_helper.from_array(np.resize(x, shape), tensor.name))


def changed(graphs, count, seed=0):
    """Bytes that change at random seldom make a valid file with extreme numbers."""
    pick = random.Random(seed).choice
    small = [each for each in map(onnx.load_from_string, graphs) if len(each.graph.node) < 4]
    for _ in range(count):
        (source := onnx.ModelProto()).CopyFrom(pick(small))
        node = pick(source.graph.node)
        for kind in pick(["a", "a", "t", "t", "at", "tt", "aa", "i", "o", "n", "n"]):
            if kind == "a" and node.attribute:
                change_attribute(pick(node.attribute), pick)
            elif kind == "i" and node.input:
                node.input[pick(range(len(node.input)))] = pick(["", *node.input])
            elif kind == "o":
                source.opset_import[0].version = pick(range(1, 26))
            elif kind == "n":
                like = [
                    each.graph.node[0]
                    for each in small
                    if each.graph.node[0].op_type == node.op_type
                ]
                for entry in pick(like or [node]).attribute[:]:
                    if all(entry.name != own.name for own in node.attribute):
                        node.attribute.append(entry)
            elif source.graph.initializer:
                change_tensor(pick(source.graph.initializer), pick)
        yield source.SerializeToString()


def written(write, *arguments, **keywords):
    write(file := io.BytesIO(), *arguments, **keywords)
    return file.getvalue()


def archives():
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    for each in x, x.astype(">f8"), np.asfortranarray(x), x > 2, x.astype(str):
        for write in np.savez, np.savez_compressed:
            yield written(write, x=each, labels=np.arange(3))


def safetensors_files():
    for dtype in np.float32, np.float16, np.uint8, bool:
        yield safetensors.numpy.save(
            {"x": np.ones((3, 2), dtype), "labels": np.arange(3)}, {"a": "b"}
        )


def tables():
    plain = "a,b,label\n1.5,2e3,cat\n-3,4,dog\n5,true,cat\n"
    yield from (plain.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16"))
    yield 'Größe\r\n\r\n"a;""x";b;Label\r\n1.000,5;2;0\r\n3;"4,5";1\r\n;;\r\n'.encode("cp1252")
    yield b"1 2  0\n3 4 1\n"
    yield b"\t0\t1\t2\n0\t1'000\t2\t1\n"


def pictures():
    picture = Image.fromarray(np.arange(1200, dtype=np.uint8).reshape(20, 20, 3))
    (exif := Image.Exif())[274] = 6
    for mode in "RGB", "L", "CMYK":
        yield written(picture.convert(mode).save, "JPEG", exif=exif, progressive=mode == "L")
    for mode in "RGB", "LA", "P", "1", "I;16":
        yield written(picture.convert("L").convert(mode).save, "PNG", exif=exif)
    for kind in "WEBP", "TIFF", "BMP":
        yield written(picture.save, kind, exif=exif)
    yield written(picture.convert("L").convert("I;16").save, "TIFF")


def tokenizer_stages():
    """Each kind of stage, under its key in a tokenizer.json."""

    def kinds(names, **settings):
        return [{"type": name, **settings} for name in names.split()]

    # A double-array trie that replaces "a" by "é".
    units = np.array([1024, 0x60 << 10, 3 << 10 | 0x161, 1 << 31, *[0] * 253], "<u4")
    character_map = base64.b64encode(units.tobytes() + "é\0".encode()).decode()
    patterns = [{"String": " "}, {"Regex": r"(?i:'s)| ?\p{L}+|\d{1,3}|\s+(?!\S)"}, {"Regex": "b*"}]
    shared = [
        *kinds("ByteLevel", add_prefix_space=True),
        *kinds("Metaspace", replacement="▁", prepend_scheme="first"),
    ]
    replaces = [{"type": "Replace", "pattern": each, "content": "▁"} for each in patterns]
    bert = dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], True)
    items = [{"SpecialToken": {"id": "s", "type_id": 0}}]
    items += [{"Sequence": {"id": text, "type_id": 1}} for text in "AB"]
    return {
        "normalizer": [
            *kinds("NFC NFD NFKC NFKD Lowercase StripAccents Nmt ByteLevel"),
            *kinds("BertNormalizer", **bert),
            *kinds("Strip", strip_left=True, strip_right=True),
            *kinds("Prepend", prepend="▁"),
            *kinds("Precompiled", precompiled_charsmap=character_map),
            *replaces,
        ],
        "pre_tokenizer": [
            *kinds("BertPreTokenizer Whitespace WhitespaceSplit"),
            *kinds("Punctuation", behavior="MergedWithPrevious"),
            *kinds("Digits", individual_digits=False),
            *kinds("CharDelimiterSplit", delimiter="b"),
            *({"type": "Split", "pattern": each, "invert": True} for each in patterns),
            *shared,
        ],
        "post_processor": [
            *kinds("BertProcessing RobertaProcessing", cls=["a", 1], sep=["b", 2]),
            *kinds(
                "TemplateProcessing",
                single=items[:2],
                pair=items,
                special_tokens={"s": {"ids": [1]}},
            ),
        ],
        "decoder": [
            *kinds("ByteFallback Fuse"),
            *kinds("Strip", content="a", start=1, stop=1),
            *kinds("WordPiece", prefix="#", cleanup=True),
            *kinds("BPEDecoder", suffix="b"),
            *replaces,
            *shared,
        ],
    }


def tokenizers():
    pick = random.Random(0)
    tokens = ["?", "a", "b", "ab", "#b", "▁", "▁a", "<0xC3>", "<0xA9>", "Ã", "Ġ"]
    ids = {"vocab": {token: number for number, token in enumerate(tokens)}, "unk_token": "?"}
    prefixed = ids | {"continuing_subword_prefix": "#"}
    models = [
        ids,
        ids | {"merges": [["a", "b"], ["▁", "a"]], "byte_fallback": True, "fuse_unk": True},
        prefixed | {"merges": ["a #b"], "ignore_merges": True, "end_of_word_suffix": ""},
        prefixed | {"max_input_chars_per_word": 9},
        {"vocab": [[token, -1.5] for token in tokens], "unk_id": 0, "byte_fallback": True},
    ]
    flags = ["special", "normalized", "single_word", "lstrip", "rstrip"]
    stages = tokenizer_stages()
    for _ in range(200):
        added = {"content": pick.choice(["<s>", "b"])} | {x: pick.random() < 0.5 for x in flags}
        file = {"model": pick.choice(models), "added_tokens": [added]}
        for key, steps in ("normalizer",) * 2, ("pre_tokenizer", "pretokenizer"), ("decoder",) * 2:
            file[key] = {"type": "Sequence", f"{steps}s": pick.sample(stages[key], 2)}
        file["post_processor"] = pick.choice(stages["post_processor"])
        text = " ab a <s> abb's é e\u0301\u0323 12, 한中ﷺ\U00031350\r\n"
        yield f"{json.dumps(file, ensure_ascii=False, separators=',:')}\0{text}".encode()


def templates():
    for expression in [
        "-7 // 2 % 3 * 1.5e3 / 2 + 9223372036854775807 - 1, 1 < 2 <= 3 != 4 not in [1]",
        r"'\x41\u00e9\101\n' ~ bos_token * 2 if tools is not none else ('a', {1: 2}) or u",
        "messages[0].content[1:-1], messages[::-2], messages.1['role'][-1], range(9, 0, -2)[1]",
        "messages | tojson(true, indent=2, separators=(',', ':'), sort_keys=true) | safe + '<'",
        "messages | selectattr('role', 'in', ['user']) | map(attribute='content.0') | first",
        "messages | rejectattr('content') | list | reverse | join(', ', 'role') | title | e",
        "messages | sort(true, attribute='role') | unique(attribute='role') | list | last",
        "messages[0] | dictsort | map('length') | select('odd') | reject('>', 1) | list",
        "messages[0].content.strip(' G').lstrip().rstrip().split(none, 1) | string | upper",
        "'a,b'.replace(',', 'É').lower().capitalize().find('é'), 'ab'.startswith(('a', 'b'))",
        "'-'.join(dict(messages[0], **{'k': 'v'}).keys()).split('-'), {}.get(1), {} | items",
        "' 1e3' | float | int | default(0, true) | replace(0, 1) | trim is sameas false",
        "strftime_now('%d %b %Y') is string and raise_exception('No')",
    ]:
        yield f"{{{{ {expression} }}}}".encode()
    for source in [
        "a\r\n  {%- if tools -%} b {%+ elif 1 +%}\n{#- c #}\n{% else %}{{- 1 -}}{% endif %}\n",
        "{% for m in messages if m.content %}{{ loop.index0, loop.last, loop.previtem }}"
        "{% if loop.first %}{% continue %}{% endif %}{{ loop.length }}{% break %}"
        "{% else %}a{% endfor %}",
        "{% set n = namespace(a=[], b='b' * 999) %}{% for k, v in messages[0].items() %}"
        "{% set n.a = n.a + [loop] %}{% set n.b = n.b + v %}{% set n.c = n %}{% endfor %}",
        "{% macro f(n, m=1) %}{% if n %}{{ f(n - 1, m=[m]) }}{% endif %}{{ m }}{% endmacro %}"
        "{% set a %}{% generation %}{{ f(3) }}{% endgeneration %}{% endset %}{{ a }}",
    ]:
        yield source.encode()


if __name__ == "__main__":
    graphs = list(models())
    for target, seeds in {
        "onnx": graphs,
        "lowering": [*graphs, *changed(graphs, 10000)],
        "npz": archives(),
        "safetensors": safetensors_files(),
        "csv": tables(),
        "image": pictures(),
        "tokenizer": tokenizers(),
        "template": templates(),
    }.items():
        (folder := Path(sys.argv[1], target)).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (folder / f"seed{number}").write_bytes(seed)
