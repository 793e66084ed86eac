"""The tokenizer against `tokenizers`: public files, tiny ones like other families', each stage."""

import json
import random
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

import onnxgrad as og

# The sample texts are in many scripts on purpose.
# ruff: noqa: RUF001

PUBLIC = """
    Xenova/all-MiniLM-L6-v2 sentence-transformers/all-mpnet-base-v2 google-bert/bert-base-cased
    sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2 openai-community/gpt2
    google-t5/t5-small google/flan-t5-small google-bert/bert-base-multilingual-cased
    FacebookAI/roberta-base FacebookAI/xlm-roberta-base openai/whisper-tiny
    HuggingFaceTB/SmolLM2-135M-Instruct
"""
ROOT = Path(__file__).parents[2]
PROSE = ((ROOT / "docs/architecture.md").read_text() + Path(__file__).read_text()).split("\n\n")
SENTENCES = [
    "I don't think they'll pay $1,234.50 for it , do you ? WE'VE asked\ttwice.\r\n\r\n  Thanks!",
    "Die Straße führt über die Brücke. Où est passé l'été ? İstanbul'da yağmur yağıyor.",
    "Сегодня утром шёл снег, и поезд опоздал. Ο ΔΡΟΜΟΣ προς τη θάλασσα είναι μακρύς.",
    "今天的天气很好，我们去公园散步吧。",
    "東京でﾗｰﾒﾝを３杯食べました。내일 아침에 다시 만나요.",
    "ذَهَبَ الطالب إلى المكتبة في الساعة ٩. הספר נמצא על הַשֻּׁלְחָן. می\u200cخواهم بروم.",
    "मुझे क़िताबें पढ़ना अच्छा लगता है। நான் தமிழ் கற்கிறேன். วันนี้น้ำขึ้นสูงมาก Tôi thích phở.",
    "👩\u200d👩\u200d👧 👍🏽 🇳🇿 ﬁne ½ x² ™ ㍿",
    "``quoted'' e\u0301\u0323 \u1100\u1161\u11a8\uac00\u11a7",
]
SPACES = [" ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "▁"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
LETTERS = [x for x in map(chr, range(0x20000)) if unicodedata.category(x)[0] != "C"]
MARKS = [x for x in LETTERS if unicodedata.combining(x)]
COMPOSED = [x for x in LETTERS if unicodedata.decomposition(x)]


def random_texts(count, tokens=(), seed=0):
    """Mixes words, spaces, added tokens, marks, and code points that are assigned or not."""
    pick = random.Random(seed).choice
    words = " ".join(SENTENCES).split()

    def part():
        codes = pick([range(0x80), range(0x300), range(0xD800), range(0xE000, 0x20000)])
        codes = pick([codes] * 9 + [range(0x20000, 0x110000)])
        pools = [words, SPACES, SPACES, tokens or words, LETTERS, MARKS, COMPOSED]
        text = pick([chr(pick(codes)), pick(pick(pools)), pick(pick(pools))])
        return pick([text] * 6 + [text * 3, unicodedata.normalize("NFD", text)])

    return ["".join(part() for _ in range(pick([1, 2, 4, 30]))) for _ in range(count)]


TEXTS = ["", " ", *SENTENCES, *random_texts(250)]


@pytest.fixture
def load(tmp_path):
    def write_and_load(contents):
        text = contents if isinstance(contents, str) else json.dumps(contents)
        (tmp_path / "tokenizer.json").write_text(text)
        return og.Tokenizer(tmp_path)

    return write_and_load


@pytest.fixture
def compare(load):
    def check(source, texts=TEXTS):
        ours, theirs = load(source), Tokenizer.from_str(source)
        theirs.no_padding()
        theirs.no_truncation()
        added = [token.content for token in theirs.get_added_tokens_decoder().values()]
        for text in [*texts, *random_texts(150 if added else 0, added, seed=1)]:
            ids = theirs.encode(text).ids
            assert ours.encode(text) == ids, ascii(text)
            assert ours.decode(ids) == theirs.decode(ids), ascii(text)
        pick = random.Random(2).choices
        for first, second in pairwise(texts[:13]):
            for adds in True, False:
                ids = theirs.encode(first, second, add_special_tokens=adds).ids
                assert ours.encode(first, second, add_special_tokens=adds) == ids
            ids += pick(range(theirs.get_vocab_size() + 5), k=30)
            ids += theirs.encode(" ".join(added[-20:])).ids
            for skips in True, False:
                assert ours.decode(ids, skip_special_tokens=skips) == theirs.decode(ids, skips)

    return check


def public(name):
    return Path(hf_hub_download(name, "tokenizer.json")).read_text()


def assembled(model, **stages):
    tokenizer = Tokenizer(model)
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    return tokenizer


def transparent(**stages):
    """Its ids spell out the bytes of each word, and where the word ends."""
    vocabulary = {token: number for number, token in enumerate(BYTES)}
    model = models.BPE(vocabulary, [], byte_fallback=True, end_of_word_suffix="|")
    return assembled(model, **stages)


@pytest.mark.parametrize("name", PUBLIC.split())
def test_public_tokenizers(compare, name):
    compare(public(name), TEXTS + PROSE)


def trained(model, *, fallback=False, added=(), **stages):
    tokenizer = assembled(model, **stages)
    options = {
        "vocab_size": 900,
        "special_tokens": ["<unk>", "<s>", "</s>"],
        "show_progress": False,
    }
    if isinstance(model, models.Unigram):
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    elif isinstance(model, models.BPE):
        for key in "continuing_subword_prefix", "end_of_word_suffix":
            options |= {key: getattr(model, key)} if getattr(model, key) else {}
        trainer = trainers.BpeTrainer(limit_alphabet=200, **options)
    else:
        trainer = trainers.WordLevelTrainer(**options)
    tokenizer.train_from_iterator(PROSE[:25] + SENTENCES, trainer)
    if fallback:
        contents = json.loads(tokenizer.to_str())
        contents["model"]["byte_fallback"] = True
        if isinstance(vocabulary := contents["model"]["vocab"], list):
            vocabulary += [[token, 0.0] for token in BYTES]
        else:
            vocabulary |= {token: len(vocabulary) + byte for byte, token in enumerate(BYTES)}
        tokenizer = Tokenizer.from_str(json.dumps(contents))
    tokenizer.add_tokens(list(added))
    return tokenizer.to_str()


def template(single, pair):
    return processors.TemplateProcessing(single, pair, [("<s>", 1), ("</s>", 2)])


def byte_level(*patterns, model=None, **stages):
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    steps = pre.Sequence([*splits, pre.ByteLevel(False, use_regex=not patterns)])
    stages = {"pre_tokenizer": steps, "decoder": decoders.ByteLevel()} | stages
    return trained(model or models.BPE(), **stages)


def sentencepiece_bpe(strips=1, **stages):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return trained(
        models.BPE(unk_token="<unk>", fuse_unk=True),
        fallback=True,
        post_processor=template("<s> $A", "<s> $A <s>:1 $B:1"),
        decoder=decoders.Sequence([*steps, decoders.Strip(" ", strips, 0)]),
        **stages,
    )


def sentencepiece_unigram(before, after, **stages):
    character_map = Tokenizer.from_str(public("google-t5/t5-small")).normalizer
    return trained(
        models.Unigram(),
        normalizer=norm.Sequence([*before, character_map, *after]),
        pre_tokenizer=pre.Metaspace(),
        post_processor=template("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
        decoder=decoders.Metaspace(),
        **stages,
    )


WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_SPACES = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
FAMILIES = {
    "llama 2": lambda: sentencepiece_bpe(
        normalizer=LLAMA_SPACES, added=[AddedToken("<pad>", normalized=True, special=True)]
    ),
    "phi 3": lambda: sentencepiece_bpe(
        normalizer=LLAMA_SPACES, added=[AddedToken("<|end|>", rstrip=True, special=True)]
    ),
    "mistral": lambda: sentencepiece_bpe(pre_tokenizer=pre.Metaspace("▁", "first", False)),
    "gemma": lambda: sentencepiece_bpe(
        strips=0,
        normalizer=norm.Replace(" ", "▁"),
        pre_tokenizer=pre.Split(" ", "merged_with_previous"),
        added=[AddedToken(token, normalized=False) for token in ("\n", "\n\n", "▁▁", "<b>")],
    ),
    "llama 3": lambda: byte_level(
        WORDS,
        model=models.BPE(ignore_merges=True),
        post_processor=processors.Sequence(
            [processors.ByteLevel(), template("<s> $A", "<s> $A <s>:1 $B:1")]
        ),
    ),
    "qwen": lambda: byte_level(WORDS.replace("{1,3}", ""), normalizer=norm.NFC()),
    "mistral nemo": lambda: byte_level(CASED_WORDS),
    "deepseek": lambda: byte_level(
        r"\p{N}{1,3}",
        "[一-龥぀-ゟ゠-ヿ]+",
        r"\s+$",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        normalizer=norm.Sequence([]),
        added=["<\uff5cUser\uff5c>"],
    ),
    "modernbert": lambda: byte_level(
        normalizer=norm.NFC(), added=["  ", "   ", AddedToken("[MASK]", lstrip=True, special=True)]
    ),
    "clip": lambda: byte_level(
        model=models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"),
        normalizer=norm.Sequence([norm.NFC(), norm.Replace(Regex(r"\s+"), " "), norm.Lowercase()]),
        pre_tokenizer=pre.Sequence(
            [
                pre.Split(Regex(r"'s|'t|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"), "removed", True),
                pre.ByteLevel(False),
            ]
        ),
        post_processor=processors.RobertaProcessing(("</s>", 2), ("<s>", 1)),
    ),
    "albert": lambda: sentencepiece_unigram(
        [norm.Replace("``", '"'), norm.NFKD(), norm.StripAccents(), norm.Lowercase()], []
    ),
    "deberta": lambda: sentencepiece_unigram(
        [norm.Strip()], [norm.Replace(Regex(" {2,}"), " ")], fallback=True
    ),
    "affixes": lambda: trained(
        models.BPE(unk_token="<unk>", continuing_subword_prefix="##", end_of_word_suffix="</w>"),
        pre_tokenizer=pre.Whitespace(),
        post_processor=processors.BertProcessing(("</s>", 2), ("<s>", 1)),
        decoder=decoders.BPEDecoder("</w>"),
    ),
    "words": lambda: trained(models.WordLevel(unk_token="<unk>"), pre_tokenizer=pre.Whitespace()),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(compare, family):
    compare(FAMILIES[family](), TEXTS + PROSE[20:35])


NORMALIZERS = [
    *(kind() for kind in (norm.NFC, norm.NFD, norm.NFKC, norm.NFKD, norm.Nmt, norm.ByteLevel)),
    *(kind() for kind in (norm.Lowercase, norm.StripAccents, norm.BertNormalizer)),
    norm.BertNormalizer(False, False, True, False),
    norm.Strip(True, False),
    norm.Strip(False, True),
    norm.Prepend("ab"),
    norm.Replace("  ", "x"),
    norm.Replace(Regex(r"\p{M}*"), "-"),
]


@pytest.mark.parametrize("normalizer", NORMALIZERS, ids=lambda each: type(each).__name__)
def test_normalizers(compare, normalizer):
    """The scheme "first" also shows which characters stem from the start of the text."""
    steps = pre.Sequence([pre.Punctuation(), pre.Metaspace("_", "first")])
    compare(transparent(normalizer=normalizer, pre_tokenizer=steps).to_str())


BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
PRE_TOKENIZERS = [
    *(kind() for kind in (pre.BertPreTokenizer, pre.Whitespace, pre.WhitespaceSplit)),
    *(pre.Digits(each) for each in (True, False)),
    *(pre.ByteLevel(True, use_regex=splits) for splits in (True, False)),
    *(pre.Metaspace("▁", scheme) for scheme in ("always", "never")),
    *(pre.Punctuation(behavior) for behavior in BEHAVIORS),
    *(
        pre.Split(Regex(r"\s|\p{Ll}*"), behavior, inverts)
        for behavior in BEHAVIORS
        for inverts in (True, False)
    ),
    pre.Split("", "isolated"),
    pre.Split(".", "removed"),
    pre.CharDelimiterSplit(" "),
]


@pytest.mark.parametrize("splitter", PRE_TOKENIZERS, ids=lambda each: type(each).__name__)
def test_pre_tokenizers(compare, splitter):
    compare(transparent(pre_tokenizer=splitter).to_str(), TEXTS[:120])


@pytest.mark.parametrize("flag", ["single_word", "lstrip", "rstrip", "special"])
@pytest.mark.parametrize("normalized", [True, False])
def test_added_tokens(compare, flag, normalized):
    tokenizer = transparent(normalizer=norm.Lowercase(), pre_tokenizer=pre.Metaspace("_", "first"))
    names = ["It", "Its", "ts", "[X]", "É", "\n"]
    tokenizer.add_tokens([AddedToken(x, normalized=normalized, **{flag: True}) for x in names])
    compare(tokenizer.to_str(), ["it Its its_ 2It ItIt", " [X] \n [x]\n\n é", *SENTENCES])


@pytest.mark.parametrize(
    ("stage", "before"),
    [
        (norm.NFKC(), "\u0345"),
        (norm.NFC(), "가"),
        (norm.BertNormalizer(), ""),
        (norm.StripAccents(), ""),
        (pre.BertPreTokenizer(), "a"),
        (pre.Whitespace(), "a"),
        (pre.Digits(), "a"),
        (pre.Split(Regex(r"\p{Lu}+|\p{Ll}+|\p{M}+|\p{N}+|\p{P}+|\p{S}+|\p{Lo}+"), "isolated"), ""),
    ],
)
def test_each_character_of_the_first_two_planes(load, stage, before):
    """Libraries know different versions of Unicode. See scripts/make_unicode_versions.py."""
    text = before.join(map(chr, [*range(0xD800), *range(0xF900, 0x20000)]))
    if isinstance(stage, norm.Normalizer):
        tokenizer, words = transparent(normalizer=stage), [stage.normalize_str(text)]
    else:
        tokenizer = transparent(pre_tokenizer=stage)
        words = [word for word, _ in stage.pre_tokenize_str(text)]
    assert bytes(load(tokenizer.to_str()).encode(text)) == "|".join([*words, ""]).encode()


def test_merges_as_strings_and_a_model_without_a_type(compare):
    contents = json.loads(byte_level())
    contents["model"]["merges"] = [" ".join(pair) for pair in contents["model"]["merges"]]
    del contents["model"]["type"]
    compare(json.dumps(contents))


@pytest.mark.parametrize("family", ["llama 2", "llama 3", "albert"])
def test_long_words(compare, family):
    letters = "".join(random.Random(0).choices("etaoin", k=30_000))
    compare(FAMILIES[family](), [letters, " " * 9000 + "a" + "\u0301\u0323" * 1000])


def test_threads_share_tokenizers(load):
    tokenizers = [load(FAMILIES[family]()) for family in ("qwen", "gemma")]

    def encode(text):
        return [tokenizer.encode(text) for tokenizer in tokenizers]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode, PROSE)) == list(map(encode, PROSE))


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}


TINY = {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": [["a", "a"]]}
DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, 'pre_tokenizer: .*"UnicodeScripts" is not'),
        ({"decoder": {"type": "CTC"}}, 'decoder: .*"CTC" is not supported'),
        ({"model": TINY | {"dropout": 0.1}}, "dropout is not supported"),
        ({"model": TINY | {"merges": ["a b"]}}, 'merge 0 needs "b"'),
        ({"model": TINY | {"merges": [["a"]]}}, "merge 0 is not a pair"),
        ({"model": TINY | {"vocab": {"a": 2**40}}}, "has the id 1099511627776"),
        ({"model": TINY | {"unk_token": "?"}}, 'needs the unknown token "?'),
        ({"normalizer": {"type": "Prepend"}}, '"prepend" is missing'),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAB"}}, "is damaged"),
        ({"normalizer": {"type": "Sequence", "normalizers": [DOUBLING] * 60}}, "times longer"),
        ({"pre_tokenizer": split("(")}, "is not valid"),
        ({"pre_tokenizer": split("(a|aa)+$")}, "backtracks too much"),
        ({"other": json.loads("[" * 99 + "]" * 99)}, "nested too deeply"),
    ],
)
def test_refusals(load, change, message):
    with pytest.raises(og.Error, match=message):
        load({"model": TINY} | change).encode("a" * 100 + "!")


@pytest.mark.parametrize("text", ["", "[]", '{"model": {"vocab": {"a"', '{"model": 3}'])
def test_files_that_are_not_tokenizers(load, text):
    with pytest.raises(og.Error):
        load(text)
