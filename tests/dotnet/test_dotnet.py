"""New projects outside the checkout, which add the package that `make dotnet` has made."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from support import ROOT, call, linear, saved, shell
from text_models import encoder, language_model

FINE_TUNE, ARRAYS = re.findall(r"```csharp\n(.*?)```", (ROOT / "docs/dotnet.md").read_text(), re.S)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NUGET_PACKAGES", str(tmp_path / "packages"))
    monkeypatch.setenv("DOTNET_ROOT", str(Path(shutil.which("dotnet")).parent))
    shell("dotnet new console --output app --no-update-check --no-restore")
    shell(f"dotnet add app package OnnxGrad --source {ROOT}/dist")
    saved(linear())

    def program(code):
        Path("app/Program.cs").write_text(code)
        shell("dotnet build app --no-restore --disable-build-servers -warnaserror --output out")
        return shell("dotnet out/app.dll")

    return program


def test_twenty_lines_fine_tune_predict_and_export(run):
    encoder("all-MiniLM")
    rows = "my card was charged twice,billing\nthe app will not start,fault\n" * 600
    Path("tickets.csv").write_text("text,label\n" + rows)
    assert len(FINE_TUNE.splitlines()) <= 20
    said = run(FINE_TUNE)
    assert "charged twice: billing (" in said
    assert "not start: fault (" in said
    assert json.loads(call("eval tuned --data tickets.csv --json").stdout)["accuracy"] == 1


def test_arrays(run):
    assert len([float(line) for line in run(ARRAYS).splitlines()]) == 2


def test_the_interface(run):
    language_model()
    assert run((Path(__file__).parent / "Checks.cs").read_text()).endswith("all hold\n")


def test_what_the_package_holds():
    (package,) = ROOT.glob("dist/OnnxGrad.*.nupkg")
    assert {
        "lib/net8.0/OnnxGrad.Managed.xml",
        "runtimes/linux-x64/native/libonnxgrad.so",
        "runtimes/win-x64/native/onnxgrad.dll",
        "licenses/libjpeg-turbo.txt",
    } <= set(zipfile.ZipFile(package).namelist())
