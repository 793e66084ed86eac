"""Small versions of public architectures, through both exporters, against their own modules."""

import numpy as np
import pytest
import torch
import torchvision
import transformers as hf
from torch import nn
from torchvision.models.convnext import CNBlockConfig
from unet import UNet

import onnxgrad as og


class Called(nn.Module):
    """Gives a model one tensor in and one tensor out."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}


def image(size=32):
    return torch.randn(2, 3, size, size)


def text(model, decodes=False):
    def call(m, x):
        decoder = (
            {"decoder_input_ids": x[:, :4], "decoder_attention_mask": x[:, :4] > 0}
            if decodes
            else {}
        )
        return m(input_ids=x, attention_mask=(x != 7).long(), **decoder)[0]

    return Called(model, call), torch.randint(8, 50, (2, 9)).index_fill(1, torch.tensor(8), 7)


def first_output(model, x):
    return Called(model, lambda m, x: m(x)[0]), x


def flattened(outputs):
    return torch.cat([each.flatten(1) for each in outputs], 1)


def retinanet():
    stages = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 16, 3, 2), nn.Conv2d(16, 16, 3, 2))
    backbone = torchvision.models.detection.backbone_utils.BackboneWithFPN(
        stages, {"1": "a", "2": "b"}, [16, 16], 16
    )
    anchors = torchvision.models.detection.anchor_utils.AnchorGenerator(((8,),) * 3, ((1.0,),) * 3)
    model = torchvision.models.detection.RetinaNet(backbone, 3, anchor_generator=anchors)
    return Called(
        model, lambda m, x: flattened(m.head(list(m.backbone(x).values())).values())
    ), image(48)


def detr():
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    model = hf.DetrForObjectDetection(
        hf.DetrConfig(backbone_config=backbone, num_queries=5, **SEQ2SEQ)
    )
    return Called(model, lambda m, x: flattened(m(x)[:2])), image()


def whisper():
    config = hf.WhisperConfig(
        vocab_size=50,
        num_mel_bins=8,
        max_source_positions=10,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
        decoder_start_token_id=1,
        use_cache=False,
        **SEQ2SEQ,
    )
    tokens = torch.randint(2, 50, (2, 4))
    call = lambda m, x: m(x, decoder_input_ids=tokens, decoder_attention_mask=tokens > 0)[0]  # noqa: E731
    return Called(hf.WhisperForConditionalGeneration(config), call), torch.randn(2, 8, 20)


VISION = {"image_size": 32, "patch_size": 8, **SMALL}
ARCHITECTURES = {
    "unet": lambda: (UNet(8), image()),
    "convnext": lambda: (
        torchvision.models.ConvNeXt(
            [CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)], layer_scale=0.5, num_classes=5
        ),
        image(),
    ),
    "shufflenet": lambda: (
        torchvision.models.ShuffleNetV2([2, 1, 1], [8, 16, 16, 16, 16], num_classes=5),
        image(64),
    ),
    "swin": lambda: (
        torchvision.models.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], num_classes=5),
        image(20),
    ),
    "vit": lambda: first_output(hf.ViTForImageClassification(hf.ViTConfig(**VISION)), image()),
    "segformer": lambda: first_output(
        hf.SegformerForSemanticSegmentation(
            hf.SegformerConfig(
                depths=[1] * 4,
                hidden_sizes=[8] * 4,
                num_attention_heads=[1, 2, 2, 4],
                decoder_hidden_size=8,
            )
        ),
        image(64),
    ),
    "retinanet": retinanet,
    "detr": detr,
    "roberta": lambda: text(hf.RobertaForMaskedLM(hf.RobertaConfig(vocab_size=50, **SMALL))),
    "llama": lambda: text(
        hf.LlamaForCausalLM(
            hf.LlamaConfig(vocab_size=50, num_key_value_heads=2, use_cache=False, **SMALL)
        )
    ),
    "t5": lambda: text(
        hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=50,
                d_model=32,
                d_kv=8,
                attn_implementation="eager",
                d_ff=48,
                num_layers=1,
                num_heads=4,
                use_cache=False,
            )
        ),
        decodes=True,
    ),
    "whisper": whisper,
    "wav2vec2": lambda: first_output(
        hf.Wav2Vec2ForCTC(
            hf.Wav2Vec2Config(
                conv_dim=(8, 8),
                conv_stride=(5, 2),
                conv_kernel=(10, 3),
                num_conv_pos_embeddings=8,
                num_conv_pos_embedding_groups=2,
                **SMALL,
            )
        ),
        torch.randn(2, 200),
    ),
}


def close(found, wanted, scale=None):
    np.testing.assert_allclose(found, wanted, 0, 2e-4 * (scale or np.abs(wanted).max()))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_and_gradients(name, dynamo, tmp_path):
    torch.manual_seed(0)
    module, x = ARCHITECTURES[name]()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.requires_grad_().add_(0.05 * torch.randn_like(parameter))
    # Nothing is folded, so that each parameter keeps its name.
    unfolded = (
        {"optimize": False} if dynamo else {"do_constant_folding": False, "opset_version": 17}
    )
    torch.onnx.export(
        module.eval(),
        (x,),
        tmp_path / "m.onnx",
        dynamo=dynamo,
        input_names=["x"],
        output_names=["y"],
        verbose=False,
        **unfolded,
    )
    loaded = og.load(tmp_path / "m.onnx")
    y = module(x.requires_grad_(x.is_floating_point()))
    close(loaded.run({"x": x.detach()})["y"], y.detach().numpy())

    seed = torch.randn_like(y)
    y.backward(seed)
    named = dict(module.named_parameters(remove_duplicate=False), x=x)
    reached = {key: value for key, value in named.items() if value.grad is not None}
    # Of a tied weight's names, the file has one.
    wrt = [key for key in reached if key == "x" or key in loaded.parameters]
    assert {id(reached[key]) for key in wrt} == set(map(id, reached.values()))
    assert set(loaded.parameters) <= set(named)
    scale = max(value.grad.abs().max().item() for value in reached.values())
    for key, found in loaded.vjp({"x": x.detach()}, {"y": seed}, wrt=wrt).items():
        wanted = reached[key].grad.numpy()
        close(found, wanted, max(np.abs(wanted).max(), 0.01 * scale))
