"""Small models for masks and boxes, with the graphs that such models are exported as."""

import itertools
import warnings

import torch
from torch import nn


def conv(before, after, stride=1, size=3):
    layer = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after), nn.SiLU())


def doubled(x):
    return nn.functional.interpolate(x, scale_factor=2.0)


class UNet(nn.Module):
    def __init__(self, classes, width=12):
        super().__init__()
        sizes = [width, 2 * width, 4 * width, 6 * width]
        self.first = conv(3, width)
        pairs = list(itertools.pairwise(sizes))
        self.down = nn.ModuleList(nn.Sequential(conv(a, b, 2), conv(b, b)) for a, b in pairs)
        self.up = nn.ModuleList(conv(a + b, a) for a, b in pairs[::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        skips = [self.first(x)]
        for layer in self.down:
            skips.append(layer(skips[-1]))
        x = skips.pop()
        for layer in self.up:
            x = layer(torch.cat([doubled(x), skips.pop()], 1))
        return self.head(x)


class GridDetector(nn.Module):
    """Anchor-free, with the decoded output of YOLOv8 and YOLO11: [batch, 4 + classes, anchors].

    Each side's distance is the mean of a distribution over bins (Li et al., "Generalized Focal
    Loss", 2020). With `joins`, a level's boxes and classes are one tensor until they are split.
    """

    BINS, STRIDES = 16, (8, 16, 32)

    def __init__(self, classes, width=16, joins=True):
        super().__init__()
        self.classes, self.joins = classes, joins
        sizes = [2 * width, 4 * width, 6 * width, 8 * width]
        self.stem = nn.Sequential(conv(3, width, 2), conv(width, sizes[0], 2))
        pairs = list(itertools.pairwise(sizes))
        self.down = nn.ModuleList(nn.Sequential(conv(a, b, 2), conv(b, b)) for a, b in pairs)
        self.up = nn.ModuleList(conv(a + b, a, size=1) for a, b in pairs[:0:-1])

        def branches(outputs):
            return nn.ModuleList(
                nn.Sequential(conv(size, 3 * width), nn.Conv2d(3 * width, outputs, 1))
                for size in sizes[1:]
            )

        self.boxes, self.scores = branches(4 * self.BINS), branches(classes)
        self.dfl = nn.Conv2d(self.BINS, 1, 1, bias=False).requires_grad_(False)
        self.dfl.weight.copy_(torch.arange(self.BINS).view(1, -1, 1, 1))

    def forward(self, x):
        levels = [self.stem(x)]
        for layer in self.down:
            levels.append(layer(levels[-1]))
        levels = levels[1:]
        for i, layer in zip([1, 0], self.up, strict=True):
            levels[i] = layer(torch.cat([doubled(levels[i + 1]), levels[i]], 1))
        batch, sides = x.shape[0], 4 * self.BINS
        boxes = [branch(level) for branch, level in zip(self.boxes, levels, strict=True)]
        scores = [branch(level) for branch, level in zip(self.scores, levels, strict=True)]

        def in_a_row(maps, channels):
            return torch.cat([each.view(batch, channels, -1) for each in maps], 2)

        if self.joins:
            both = [torch.cat(pair, 1) for pair in zip(boxes, scores, strict=True)]
            boxes, scores = in_a_row(both, sides + self.classes).split([sides, self.classes], 1)
        else:
            boxes, scores = in_a_row(boxes, sides), in_a_row(scores, self.classes)
        points, strides = [], []
        for level, stride in zip(levels, self.STRIDES, strict=True):
            rows, columns = (torch.arange(size) + 0.5 for size in level.shape[2:])
            grid = torch.meshgrid(rows, columns, indexing="ij")
            points.append(torch.stack([grid[1].flatten(), grid[0].flatten()]))
            strides.append(torch.full_like(points[-1][:1], stride))
        shares = boxes.view(batch, 4, self.BINS, -1).transpose(2, 1).softmax(1)
        before, after = self.dfl(shares).view(batch, 4, -1).chunk(2, 1)
        first, last = torch.cat(points, 1) - before, torch.cat(points, 1) + after
        boxes = torch.cat([(first + last) / 2, last - first], 1) * torch.cat(strides, 1)
        return torch.cat([boxes, scores.sigmoid()], 1)


def export(
    module, path, side, *, inputs=("images",), outputs=("output0",), open_axes=(), **options
):
    """As for inference: batch norms are folded, and the batch is 1 unless its axis is open."""
    axes = {axis: ["batch", "", "height", "width"][axis] for axis in open_axes}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            (torch.zeros(1, 3, side, side),),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={inputs[0]: axes} if axes else None,
            **({"dynamo": False, "opset_version": 17} | options),
        )
    return str(path)
