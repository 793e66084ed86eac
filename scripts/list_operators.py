"""Prints the page docs/operator_list.md, from the registry and the `onnx` package's schemas."""

from collections import defaultdict

import onnx.defs

import onnxgrad as og

HEADER = """# The list of operators

`scripts/list_operators.py` writes this page, and a test keeps it current. The opsets are those in
which ONNX changed an operator, and it is read in all from the first on. An operator without a
gradient gives whole numbers, truth values, steps or chance, so a gradient stops there.

| operator | opsets | gradient |
|---|---|---|"""


def page() -> str:
    versions = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        versions[f"{schema.domain}.{schema.name}".lstrip(".")].append(schema.since_version)
    ours = og.operators()
    lines = [HEADER]
    for name in sorted(ours, key=lambda name: (name.rpartition(".")[0], name)):
        opsets = ", ".join(map(str, sorted(versions.get(name, [1]))))
        lines.append(f"| {name} | {opsets} | {'yes' if ours[name] else 'no'} |")
    lines.append("\n## Not supported\n")
    lines.extend(f"- {name}" for name in sorted(set(versions) - set(ours)))
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
