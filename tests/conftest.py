"""Each fixture imports what it needs, since the suites run in environments that differ."""

import pytest


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def two_threads():
    """An arena holds each thread's scratch, so its size would depend on the machine."""
    import onnxgrad as og

    og.set_threads(2)
    yield
    og.set_threads(0)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The prefix of a copy that pkg-config and the loader find."""
    from support import build_folder, shell

    prefix = tmp_path / "prefix"
    shell(f"cmake --install {build_folder()} --prefix {prefix}")
    libraries = next(prefix.rglob("libonnxgrad.so")).parent
    monkeypatch.setenv("PKG_CONFIG_PATH", str(libraries / "pkgconfig"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries))
    return prefix
