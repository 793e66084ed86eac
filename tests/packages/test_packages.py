"""Each way to install what is committed, in a new environment outside the checkout."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

ROOT = Path(__file__).parents[2]
BUILDING, WHEEL, LIBRARY = re.findall(
    r"```sh\n(.*?)```", (ROOT / "docs/installing.md").read_text(), re.DOTALL
)
MODEL = """<ir_version: 8, opset_import: ["" : 17]>
net (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {0, 0, 0, 0}> {
    y = MatMul(x, w)
    narrow = Cast<to = 16>(y)
}"""
TRAIN = """
import numpy as np, onnxgrad as og
trainer = og.Trainer(og.load("model.onnx"))
trainer.fit("train.npz")
assert trainer.evaluate("train.npz")["accuracy"] == 1
assert trainer.model.run({"x": np.eye(2)}, outputs=["narrow"])["narrow"].dtype == np.float32
"""
SYSTEM = r"(linux-vdso|ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+))\.so"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    paths = [each for each in os.environ["PATH"].split(":") if not each.startswith(str(ROOT))]
    monkeypatch.setenv("PATH", ":".join([f"{tmp_path}/env/bin", *paths]))
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.savez("train.npz", x=np.eye(2)[np.arange(20) % 2], labels=np.arange(20) % 2)

    def run(line):
        return subprocess.check_output(["bash", "-ec", line], text=True)

    run(f"{sys.executable} -m venv env && git clone -q {ROOT} source && cd source && {BUILDING}")
    return run


def check_installed(shell):
    shell("rm -rf source")
    assert sorted(re.findall(r"^\w+", shell("pip freeze"), re.MULTILINE)) == ["numpy", "onnxgrad"]
    shell(f"python -c '{TRAIN}'")
    shell("onnxgrad train model.onnx --data train.npz -o tuned.onnx")
    assert "accuracy: 1\n" in shell("onnxgrad eval tuned.onnx --data train.npz")
    for binary in Path("env/bin/onnxgrad"), next(Path("env").rglob("onnxgrad/_core*.so")):
        for line in shell(f"ldd {binary}").splitlines():
            assert re.search(SYSTEM, line) or f"=> {Path.cwd()}/env/" in line


def test_the_wheel_from_the_sdist(shell):
    shell(f"{sys.executable} -m venv maker && maker/bin/pip install build")
    shell("maker/bin/python -m build --sdist source")
    shell("mkdir unpacked && tar -C unpacked -xf source/dist/*.gz --strip-components 1")
    shell(f"cd unpacked && {WHEEL.splitlines()[1]}")
    (wheel,) = Path("unpacked/dist").glob("*.whl")
    print(f"{wheel.name}: {wheel.stat().st_size} bytes")
    assert wheel.stat().st_size <= 10**7
    shell(f"pip install {wheel}")
    check_installed(shell)


def test_a_git_url(shell):
    shell(f"pip install git+file://{Path.cwd()}/source")
    check_installed(shell)


def test_the_library(shell):
    shell(f"export HOME=$PWD && cd source\n{LIBRARY}\ncp examples/native/train.c .. && rm -rf $PWD")
    libraries = next(Path(".local").rglob("libonnxgrad.so")).parent.resolve()
    shell(
        f"cc train.c $(PKG_CONFIG_PATH={libraries}/pkgconfig pkg-config --cflags --libs onnxgrad)"
    )
    assert "epoch 10" in shell(f"LD_LIBRARY_PATH={libraries} ./a.out model.onnx train.npz out.onnx")


def test_the_shared_wheel_in_a_debian_that_has_only_python(shell):
    """`make wheel` has made it."""
    (wheel,) = ROOT.glob("dist/*-cp311-*manylinux*.whl")
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist() if "/licenses/" in name}
    assert {"LICENSE", "nanobind.txt", "libjpeg-turbo.txt", "highway.txt", "stb.txt"} <= names
    shell("pip download --quiet --dest wheels numpy pip && rm -rf source env")
    shell(f"cp {wheel} model.onnx train.npz wheels")
    mirrors = " ".join(map(str, Path("/etc/apt").rglob("*.sources"))) or "/etc/apt/sources.list"
    inside = f"""cd wheels && export PIP_BREAK_SYSTEM_PACKAGES=1 PATH=/usr/local/bin:/usr/bin
        python3 pip-*.whl/pip install --quiet --no-index --find-links . onnxgrad
        python3 -c '{TRAIN}'
        onnxgrad train model.onnx --data train.npz -o tuned.onnx
        onnxgrad eval tuned.onnx --data train.npz | grep -x 'accuracy: 1'
        """.replace("pip-*.whl", next(Path("wheels").glob("pip-*")).name)
    Path("wheels/check.sh").write_text(inside)
    hooks = "--customize-hook='copy-in wheels /' "
    hooks += """--customize-hook='chroot "$1" sh -e wheels/check.sh'"""
    shell(f"mmdebstrap --variant=apt --include=python3 {hooks} bookworm /dev/null {mirrors}")
