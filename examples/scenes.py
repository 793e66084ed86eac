"""Composes scenes of clothes from Fashion-MNIST, with masks and with boxes.

    python scenes.py DIR [SCENES] [SIDE] [CLASSES]

It writes DIR/masks, with train/ and val/ that each have images/ and masks/, and DIR/boxes, with
images/, labels/ and a data.yaml as for YOLO, and the same boxes in train.json and val.json as for
COCO.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from fashion_mnist import read_split
from PIL import Image

NAMES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "shoe", "bag", "boot"]
ORDER = [1, 8, 7, 0, 9, 3, 5, 2, 4, 6]  # The most distinct kinds come first.
Box = tuple[int, int, int, int, int]  # The class, and then left, top, right and bottom.


def scene(
    clothes: list[np.ndarray], side: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, list[Box]]:
    """Up to four tinted items on a dark, noisy ground. At 4 by 3, it has to be letterboxed."""
    height, width = side * 3 // 4, side
    image = generator.uniform(0, 50, 3) + generator.normal(0, 6, (height, width, 3))
    mask = np.zeros((height, width), np.uint8)
    boxes: list[Box] = []
    for _ in range(generator.integers(2, 6)):
        kind = int(generator.integers(len(clothes)))
        size = int(generator.integers(side // 5, side * 2 // 5))
        item = Image.fromarray(clothes[kind][generator.integers(len(clothes[kind]))])
        grey = np.asarray(item.resize((size, size), Image.Resampling.BILINEAR))
        top, left = (int(generator.integers(room - size + 1)) for room in (height, width))
        window = np.s_[top : top + size, left : left + size]
        is_item = grey > 24
        if mask[window][is_item].any() or not is_item.any() or len(boxes) == 4:
            continue
        image[window][is_item] = 50 + grey[is_item, None] * generator.uniform(0.4, 0.8, 3)
        mask[window][is_item] = kind + 1
        rows, columns = (axis.tolist() for axis in np.nonzero(is_item))
        edges = left + min(columns), top + min(rows), left + max(columns) + 1, top + max(rows) + 1
        boxes.append((kind, *edges))
    return image.clip(0, 255).astype(np.uint8), mask, boxes


def placed(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_scenes(root: Path, count: int = 2000, side: int = 96, classes: int = 4) -> None:
    names = [NAMES[kind] for kind in ORDER[:classes]]
    for part, source, scenes in [("train", "train", count), ("val", "t10k", count // 5)]:
        split = read_split(source)
        clothes = [split["x"][split["labels"] == kind, 0] for kind in ORDER[:classes]]
        generator = np.random.default_rng(scenes)
        coco: dict[str, list[Any]] = {
            "categories": [{"id": i + 1, "name": name} for i, name in enumerate(names)],
            "images": [],
            "annotations": [],
        }
        for number in range(scenes):
            image, mask, boxes = scene(clothes, side, generator)
            name = f"{number:05}.png"
            Image.fromarray(image).save(placed(root / "masks" / part / "images" / name))
            Image.fromarray(mask).save(placed(root / "masks" / part / "masks" / name))
            Image.fromarray(image).save(placed(root / "boxes/images" / part / name))
            h, w = mask.shape
            lines = [
                f"{kind} {(x0 + x1) / 2 / w} {(y0 + y1) / 2 / h} {(x1 - x0) / w} {(y1 - y0) / h}\n"
                for kind, x0, y0, x1, y1 in boxes
            ]
            placed(root / "boxes/labels" / part / f"{number:05}.txt").write_text("".join(lines))
            file = f"images/{part}/{name}"
            coco["images"].append({"id": number, "file_name": file, "height": h, "width": w})
            for kind, x0, y0, x1, y1 in boxes:
                coco["annotations"].append(
                    {
                        "id": len(coco["annotations"]) + 1,
                        "image_id": number,
                        "category_id": kind + 1,
                        "bbox": [x0, y0, x1 - x0, y1 - y0],
                        "area": (x1 - x0) * (y1 - y0),
                        "iscrowd": 0,
                    }
                )
        (root / "boxes" / f"{part}.json").write_text(json.dumps(coco))
    (root / "masks/classes.txt").write_text("\n".join(["background", *names]))
    (root / "boxes/data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {names}\n")


if __name__ == "__main__":
    write_scenes(Path(sys.argv[1]), *map(int, sys.argv[2:]))
