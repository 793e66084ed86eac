"""Times a step of a U-Net beside PyTorch's, and prints a Markdown table.

    python unet.py DIR

The network has the operators that the seven workloads lack: Resize, Pad, Concat, Slice,
InstanceNormalization, GroupNormalization and ConvTranspose.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from compare import print_head, print_row
from pytorch_peer import tune_process
from scaling import ratio
from torch import nn
from torch.nn import functional

import onnxgrad as og


def block(before: int, after: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1, padding_mode="reflect"),
        nn.InstanceNorm2d(after, affine=True),
        nn.LeakyReLU(),
        nn.Conv2d(after, after, 3, padding=1),
        nn.GroupNorm(4, after),
        nn.SiLU(),
    )


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        sizes = [3, width, 2 * width, 4 * width, 8 * width]
        self.down = nn.ModuleList(map(block, sizes, sizes[1:]))
        self.transposed = nn.ConvTranspose2d(8 * width, 4 * width, 2, stride=2)
        self.up = nn.ModuleList(block(a * width, b * width) for a, b in [(8, 2), (4, 1), (2, 1)])
        self.head = nn.Conv2d(width, 4, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](functional.pad(x, (4, 4, 4, 4)))]
        for layer in self.down[1:]:
            skips.append(layer(functional.max_pool2d(skips[-1], 2)))
        x = self.up[0](torch.cat([self.transposed(skips[3]), skips[2]], 1))
        for layer, skip, mode in zip(
            self.up[1:], skips[1::-1], ["nearest", "bilinear"], strict=True
        ):
            x = layer(torch.cat([functional.interpolate(x, scale_factor=2, mode=mode), skip], 1))
        return self.head(x[:, :, 4:-4, 4:-4])


def main(folder: Path) -> None:
    tune_process()
    torch.manual_seed(0)
    model, x, labels = UNet(32), torch.randn(4, 3, 120, 120), torch.randint(4, (4, 120, 120))
    torch.onnx.export(model, (x,), folder / "unet.onnx", dynamo=False, input_names=["x"])
    batch = {"x": x.numpy(), "labels": labels.numpy()}
    np.savez(folder / "unet.npz", **batch)
    trainer = og.Trainer(og.load(folder / "unet.onnx"), optimizer=og.AdamW(1e-4))

    def against(layout: torch.memory_format) -> str:
        images = x.contiguous(memory_format=layout)
        optimizer = torch.optim.AdamW(model.to(memory_format=layout).parameters(), 1e-4, fused=True)

        def step() -> None:
            optimizer.zero_grad()
            functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

        return f"{ratio(step, lambda: trainer.step(batch)):.2f}"

    print()
    print_head("", "x PyTorch", "x PyTorch, channels-last")
    print_row("U-Net step", against(torch.contiguous_format), against(torch.channels_last))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
