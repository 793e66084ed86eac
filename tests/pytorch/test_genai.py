"""Tiny language models from onnxruntime-genai's builder, against ONNX Runtime and transformers."""

import runpy
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
import torch
import transformers as hf
from support import assert_close

import onnxgrad as og

WORDS, GROUPS, WIDTH, WINDOW = 112, 2, 16, 4
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": GROUPS,
    "head_dim": WIDTH,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SMALL),
    "qwen2": lambda: hf.Qwen2Config(**SMALL, tie_word_embeddings=True),
    "qwen3": lambda: hf.Qwen3Config(**SMALL),
    "gemma2": lambda: hf.Gemma2Config(
        **SMALL, sliding_window=WINDOW, attn_logit_softcapping=2.0, query_pre_attn_scalar=WIDTH
    ),
    "gemma3": lambda: hf.Gemma3TextConfig(
        **SMALL, sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"]
    ),
    "phi3": lambda: hf.Phi3Config(
        **SMALL, original_max_position_embeddings=8, rope_parameters=LONG_ROPE
    ),
}
TOKENS = np.random.default_rng(0).integers(3, WORDS, (3, 7))
MASK = np.int64(np.arange(7) < np.array([[7], [3], [5]]))


@pytest.fixture(scope="module", params=CONFIGS)
def original(request, tmp_path_factory):
    """A random model of transformers, and the folder that it is saved in."""
    torch.manual_seed(0)
    config, folder = CONFIGS[request.param](), tmp_path_factory.mktemp(request.param)
    module = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    module.save_pretrained(folder)
    words = tokenizers.models.BPE({str(i): i for i in range(WORDS)}, [])
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return module, folder


def config_for_builder(*arguments, read=hf.AutoConfig.from_pretrained, **options):
    """The builder reads Gemma 3's two rotary bases from where transformers 4 kept them."""
    config = read(*arguments, **options)
    if isinstance(config, hf.Gemma3TextConfig):
        bases = config.rope_parameters
        config.rope_local_base_freq = bases["sliding_attention"]["rope_theta"]
        config.rope_parameters = bases["full_attention"]
    return config


def built(folder, precision):
    """The builder runs in this process, which has already imported PyTorch."""
    path = folder / precision / "model.onnx"
    line = f"builder -i {folder} -o {path.parent} -c {folder}/cache -e cpu -p {precision}"
    if precision == "int4":
        # Or ONNX Runtime would round the activations to eight bits.
        line += " --extra_options accuracy_level=1"
    if not path.exists():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ORT_DISABLE_TELEMETRY", "1")
            patch.setattr(sys, "argv", line.split())
            patch.setattr(hf.AutoConfig, "from_pretrained", config_for_builder)
            runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    return path


def prompt(loaded, tokens=TOKENS, mask=MASK, window=0):
    """With empty caches. ONNX Runtime needs room for a `window` in those that slide."""
    inputs = {"input_ids": tokens, "attention_mask": mask}
    for each in loaded.inputs:
        if each.name.startswith("past"):
            rows = window if "sliding" in each.shape[2] else 0
            inputs[each.name] = np.zeros((len(tokens), GROUPS, rows, WIDTH), np.float32)
    return inputs


def runner(path):
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_logits_of_a_padded_batch_and_of_cached_decoding(original, precision):
    path = built(original[1], precision)
    loaded, theirs = og.load(path), runner(path)
    logits = loaded.run(prompt(loaded))["logits"]
    # With a cache that slides, ONNX Runtime takes no padding.
    if not original[0].config.model_type.startswith("gemma"):
        assert_close(logits[MASK > 0], theirs(prompt(loaded))["logits"][MASK > 0])
    for i, length in enumerate(MASK.sum(1)):
        alone = prompt(loaded, TOKENS[i : i + 1, :length], MASK[i : i + 1, :length], WINDOW)
        assert_close(logits[i, :length], theirs(alone)["logits"][0])

    def decode(run, window):
        inputs = prompt(loaded, TOKENS[:1, :3], MASK[:1, :3], window)
        for length in range(4, 11):
            outputs = run(inputs)
            yield outputs.pop("logits")
            inputs = {k.replace("present", "past_key_values"): v for k, v in outputs.items()}
            inputs["input_ids"] = np.array([[length]])
            inputs["attention_mask"] = np.ones((1, length), np.int64)

    for found, wanted in zip(decode(loaded.run, 0), decode(theirs, WINDOW), strict=True):
        assert_close(found, wanted)


def gradient_of(name, module):
    """transformers' gradient for one of the builder's weights, in the builder's layout."""
    gradients = {k: v.grad.numpy() for k, v in module.named_parameters(remove_duplicate=False)}
    own = name.replace(".attn.", ".self_attn.").replace(".MatMul.", ".").replace(".Add.", ".")
    own = own.replace("norm.layernorm.", "norm.")
    if "final_norm" in own:
        own = "model.norm.weight"
    if own in gradients:
        found = gradients[own]
    elif "qkv_proj" in own:
        found = np.concatenate([gradients[own.replace("qkv", part)] for part in "qkv"])
    else:
        halves = np.split(gradients[own.replace("gate_", "up_").replace("up_", "gate_up_")], 2)
        found = halves["up_" in own]
    return found.T if ".MatMul." in name else found


def test_parameters_and_gradients_are_those_of_transformers(original):
    module, folder = original
    loaded = og.load(built(folder, "fp32"))
    logits = module(torch.tensor(TOKENS), attention_mask=torch.tensor(MASK)).logits
    seed = torch.randn_like(logits) * torch.tensor(MASK)[..., None]
    logits.backward(seed)
    assert_close(loaded.run(prompt(loaded))["logits"][MASK > 0], logits.detach()[MASK > 0])
    # So the rotary caches are not among them.
    assert sum(x.size for x in loaded.parameters.values()) == module.num_parameters()
    for name, found in loaded.vjp(prompt(loaded), {"logits": seed}).items():
        assert_close(found, gradient_of(name, module), 1e-4)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_lora_trains_and_the_export_runs_in_onnx_runtime(original, precision, tmp_path):
    path = built(original[1], precision)
    loaded = og.load(path)
    loss = og.CrossEntropy(output="logits")
    trainer = og.Trainer(loaded, loss=loss, lora=og.LoRA(4), optimizer=og.AdamW(0.01))
    for layer in ("v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"):
        assert sum(layer in name for name in trainer.trainable) == 4
    batch = prompt(loaded) | {"labels": np.where(MASK, TOKENS[::-1], -100)}
    losses = [trainer.step(batch) for _ in range(5)]
    assert losses[-1] < 0.9 * losses[0]
    trainer.export(tmp_path / "model.onnx")
    inputs = prompt(loaded, mask=np.ones_like(MASK), window=WINDOW)
    wanted = runner(tmp_path / "model.onnx")(inputs)
    for name, found in trainer.model.run(inputs).items():
        assert_close(found, wanted[name])
    before, after = onnx.load(path).graph, onnx.load(tmp_path / "model.onnx").graph
    assert (after.input, after.output) == (before.input, before.output)
    packed = [{x.name: x.raw_data for x in each.initializer} for each in (before, after)]
    assert precision == "fp32" or packed[0].items() <= packed[1].items()
