"""Writes the files that follow from the library's schema of options.

    python generate.py [--check]

With --check, it only says which are out of date. `make generated` builds the library and runs it.
"""

import dataclasses
import inspect
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import generate_dotnet as dotnet

import onnxgrad as og
from onnxgrad import _core

ROOT = Path(__file__).resolve().parent.parent
SCHEMA: dict[str, list[Any]] = vars(_core)["_schema"]()
NOTICE = "`make generated` writes this file from {}."

# By Option::Type, for those that optimizers and losses have.
CPP_TYPES = {
    0: "bool",
    1: "int64_t",
    3: "double",
    4: "std::string",
    8: "std::vector<double>",
    9: "std::vector<std::string>",
}


def cpp_member(name: str, kind: int, initial: object, help_text: str, parts: int) -> str:
    spelled = {0: CPP_TYPES[kind], 2: "std::pair<double, double>"}.get(parts)
    spelled = spelled or f"std::array<double, {parts}>"
    if initial is None:
        declaration = f"std::optional<{spelled}> {name}{{}}"
    elif isinstance(initial, list) or initial == "":
        declaration = f"{spelled} {name}{{{repr(initial)[1:-1]}}}"
    else:
        literal = f'"{initial}"' if isinstance(initial, str) else repr(initial).lower()
        declaration = f"{spelled} {name} = {literal}"
    return f"/// {help_text}\n{declaration};\n"


def cpp_header(family: str, base: str, source: str, more_members: dict[str, str]) -> str:
    text = (
        f"// A struct for each kind of {base.lower()}. {NOTICE.format(source)}\n#pragma once\n\n"
        f'#include "onnxgrad/{base.lower()}.hpp"\n\nnamespace onnxgrad {{\n\n'
    )
    for name, class_name, summary, options in SCHEMA[family]:
        values = ", ".join(f'{{"{each[0]}", option_value({each[0]})}}' for each in options)
        arguments = ", ".join([f'"{name}"', f"{{{values}}}", *more_members])
        text += (
            f"/// {summary}\nstruct {class_name} {{\n"
            + "".join(cpp_member(*each) for each in options)
            + "".join(f"{spelled} {member}{{}};\n" for member, spelled in more_members.items())
            + f"\noperator {base}() const {{  // NOLINT(google-explicit-constructor)\n"
            + f"return {{{arguments}}};\n}}\n}};\n\n"
        )
    return text + "}  // namespace onnxgrad\n"


STUB_START = f"""# {NOTICE.format("python/bindings")}
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, overload, type_check_only

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

@type_check_only
class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...

@type_check_only
class SupportsSerialize(Protocol):
    def SerializeToString(self) -> bytes: ...

__version__: str
"""


def docstring(text: str | None) -> str:
    if not text:
        return " ..."
    lines = [
        textwrap.fill(line, 84, subsequent_indent=" " * 8 if line.startswith(" ") else "")
        for line in text.splitlines()
    ]
    whole = "\n".join(lines)
    ending = "\n" if "\n" in whole else ""
    return "\n" + textwrap.indent(f'"""{whole}{ending}"""', "    ")


def function_stub(function: Callable[..., object]) -> str:
    signature, text, _ = function.__nb_signature__[0]  # type: ignore[attr-defined]
    if signature.startswith(("def __eq__", "def __ne__")):
        return f"{signature}: ...  # type: ignore[override]\n"
    if signature.startswith("def call("):
        several = signature.replace("**", "outputs: int, **").replace("> Symbol", "> list[Symbol]")
        return f"@overload\n{several}: ...\n@overload\n{signature}:{docstring(text)}\n"
    return f"{signature}:{docstring(text)}\n"


def member_stubs(owner: type) -> Iterator[str]:
    if dataclasses.is_dataclass(owner):
        for each in dataclasses.fields(owner):
            default = f"field(default={each.default!r}, kw_only={each.kw_only})"
            yield f"{each.name}: {each.type}" + f" = {default}" * (
                each.default is not dataclasses.MISSING
            )
        return
    for name, member in vars(owner).items():
        if isinstance(member, property):
            for decorator, part in ("property", member.fget), (f"{name}.setter", member.fset):
                if part:
                    yield f"@{decorator}\n" + function_stub(part).replace("def (", f"def {name}(")
        elif hasattr(member, "__nb_signature__") and name not in UNTYPED:
            yield function_stub(member)


# These have the types that their bases give them.
UNTYPED = {"__repr__", "__contains__", "__bool__", "__getstate__", "__setstate__"}


def stub() -> str:
    text = STUB_START + f"__all__ = {og.__all__!r}\n"
    for name in og.__all__[:-1]:
        member = getattr(og, name)
        if not inspect.isclass(member):
            text += function_stub(member)
            continue
        bases = [base.__name__ for base in member.__bases__ if base is not object]
        bases += ["Mapping[str, NDArray[Any]]"] * (member is og.Weights)
        text += "@dataclass(frozen=True)\n" * dataclasses.is_dataclass(member)
        text += f"class {name}({', '.join(bases)}):{docstring(member.__doc__)}\n"
        text += textwrap.indent("\n".join(member_stubs(member)), "    ") + "\n"
    return text


def cell(text: str) -> str:
    return text.replace("|", "\\|").replace("*", "\\*")


def class_table(owner: type) -> str:
    summary, _, arguments = (owner.__doc__ or "").partition("\n\nArgs:\n")
    helps = dict(line.strip().split(": ", 1) for line in arguments.splitlines())
    rows = [
        f"| `{each.name}` | {'' if each.default is dataclasses.MISSING else f'`{each.default!r}`'} "
        f"| {cell(helps[each.name])} |\n"
        for each in dataclasses.fields(owner)
        if each.name != "groups"
    ]
    head = "| option | default | |\n|---|---|---|\n"
    return f"\n### {owner.__name__}\n\n{summary}\n\n{head}{''.join(rows)}"


def options_page() -> str:
    text = f"""# Options

{NOTICE.format("the library's schema").replace("file", "page")}

## Flags and keys

`onnxgrad train` takes all of these, and `onnxgrad COMMAND --help` lists those of another command.
In C, each is a key of `onnxgrad_options_set`, without its dashes. In Python, it is a keyword of
`load`, `Dataset`, `Trainer` or `fit`, or of a class below. A switch that is on by default is turned
off as in `--standardize=false`. In C#, `--batch-size` is the property `BatchSize`.
"""
    for heading, keys in groupby(SCHEMA["keys"], lambda key: key[0]):
        text += f"\n### {heading}\n\n| flag | |\n|---|---|\n"
        for _, name, placeholder, help_text, _ in keys:
            text += f"| `{f'--{name} {placeholder}'.strip()}` | {cell(help_text)} |\n"
    for title, base, remark in [
        ("Optimizers", og.Optimizer, "Each also takes `groups`, and a schedule as its `lr`."),
        ("Schedules", og.Schedule, "In C++, `Step` is `StepDecay`."),
        ("Losses", og.Loss, "[Training](training.md#losses) has sums, `Graph` and `None`."),
    ]:
        text += f"\n## {title}\n\n{remark}\n" + "".join(map(class_table, base.__subclasses__()))
    return (
        text + "\n## Others\n" + "".join(map(class_table, [og.LoRA, og.AutoLossScale, og.Dataset]))
    )


def piped(text: str, *command: str | Path) -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def files() -> Iterator[tuple[str, str]]:
    for family, base, more_members in [
        ("optimizers", "Optimizer", {"schedule": "LrSchedule", "groups": "Groups"}),
        ("losses", "Loss", {}),
    ]:
        name = f"include/onnxgrad/{family}.hpp"
        text = cpp_header(family, base, f"src/train/{family}/{family}.cpp", more_members)
        yield name, piped(text, "clang-format", f"--assume-filename={ROOT / name}")
    name = "python/onnxgrad/_core.pyi"
    ruff = Path(sys.executable).with_name("ruff")
    text = piped(stub(), ruff, "check", "--fix-only", "--quiet", "--stdin-filename", ROOT / name)
    yield name, piped(text, ruff, "format", "--stdin-filename", ROOT / name)
    yield "docs/options.md", options_page()
    header = (ROOT / "include/onnxgrad/onnxgrad.h").read_text()
    yield "dotnet/Native.g.cs", dotnet.imports(header, NOTICE.format("onnxgrad.h"))
    yield "dotnet/Options.g.cs", dotnet.options(SCHEMA["keys"], NOTICE.format("the schema"))


def main() -> int:
    stale = []
    for name, text in files():
        if not (ROOT / name).exists() or (ROOT / name).read_text() != text:
            stale.append(name)
            if "--check" not in sys.argv:
                (ROOT / name).write_text(text)
    if stale and "--check" in sys.argv:
        print(f"These are out of date, so run `make generated`: {', '.join(stale)}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
