"""Checks that each folder of the library includes only from itself and the layers under it.

Only the platform layer may include the operating system's headers.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LAYERS = [
    "core",
    "graph",
    "passes",
    "onnx",
    "runtime",
    "cpu",
    "cuda",
    "data",
    "train",
    "options",
]

SCHEMA = ("schema", "fields")
SYSTEM_HEADER = r"^#include <(sys/.+|(?:unistd|fcntl|dlfcn|link|sched|pthread|windows|io)\.h)>"

# A public header belongs to the layer that implements it. Those not listed are train's.
PUBLIC = {
    "dtype.hpp": "core",
    "error.hpp": "core",
    "tensor.hpp": "core",
    "conv_options.hpp": "onnx",
    "operators.hpp": "onnx",
    "symbol.hpp": "onnx",
    "value_info.hpp": "core",
    "threads.hpp": "core",
    "options.hpp": "core",
    "precision.hpp": "core",
    "data.hpp": "data",
    "tokenizer.hpp": "data",
}


def depth(name: Path) -> int:
    # The schema lies below all that it describes, and only the keys above.
    folder = "core" if name.parent.name == "options" and name.stem in SCHEMA else name.parts[0]
    folder = "train" if folder == "tasks" else folder  # Tasks are a part of training.
    return LAYERS.index(PUBLIC.get(name.name, "train") if folder == "onnxgrad" else folder)


def allows(source: Path, included: Path) -> bool:
    top, name = source.parts[0], Path(*source.parts[1:])
    if top == "src":
        if {name.parts[0], included.parts[0]} == {"cpu", "cuda"}:
            return False  # The devices stand side by side.
        return depth(included) <= depth(name)
    if top == "include":
        return included.parts[0] == "onnxgrad" and depth(included) <= depth(name)
    # The faces are thin: beside their own headers, they see the public ones and two helpers.
    return len(included.parts) == 1 or included.parts[0] in ("onnxgrad", "core", "options")


def sources() -> list[Path]:
    tops = ("include", "src", "c", "cli", "python")
    return [path for top in tops for path in sorted((ROOT / top).rglob("*.[ch]pp"))]


def main() -> int:
    faults = [
        f"{path.relative_to(ROOT)} must not include {included}"
        for path in sources()
        for included in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
        if not allows(path.relative_to(ROOT), Path(included))
    ]
    faults += [
        f"{path.relative_to(ROOT)} includes <{included}>, which only src/core/platform may"
        for path in sources()
        if "platform" not in path.parts
        for included in re.findall(SYSTEM_HEADER, path.read_text(), re.MULTILINE)
    ]
    print("\n".join(faults) or "All includes point down.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
