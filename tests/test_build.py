"""Which modules ``setup.py`` builds for each platform, and with which flags."""

import runpy
import sysconfig
from pathlib import Path

import Cython.Build
import pytest
import setuptools

ROOT = Path(__file__).parents[1]
X86 = ["baseline", "avx2", "avx512"]


@pytest.mark.parametrize(
    "platform, archflags, isas, is_universal",
    [
        ("linux-x86_64", "", X86, False),
        ("linux-aarch64", "-arch x86_64", ["baseline"], False),
        ("win-amd64", "", X86, False),
        ("macosx-11.0-x86_64", "", X86, False),
        ("macosx-11.0-arm64", "", ["baseline"], False),
        ("macosx-10.9-universal2", "", X86, True),
        ("macosx-10.9-universal2", "-arch x86_64", X86, False),
        ("macosx-10.9-universal2", "-arch arm64", ["baseline"], False),
        ("macosx-11.0-arm64", "-arch arm64 -arch x86_64", X86, True),
    ],
)
def test_setup_selects_modules_and_flags_per_platform(
    platform, archflags, isas, is_universal, monkeypatch
):
    options = {}
    monkeypatch.setattr(sysconfig, "get_platform", lambda: platform)
    monkeypatch.setattr(Cython.Build, "cythonize", lambda extensions, **_: extensions)
    monkeypatch.setattr(setuptools, "setup", options.update)
    monkeypatch.setenv("ARCHFLAGS", archflags)
    runpy.run_path(str(ROOT / "setup.py"))

    modules = options["ext_modules"]
    assert [module.name for module in modules] == [f"voxwin._kernels_{isa}" for isa in isas]
    for isa, module in zip(isas, modules, strict=True):
        flags = module.extra_compile_args
        x86_prefixes = {flags[i - 1] for i, flag in enumerate(flags) if flag.startswith("-m")}
        assert bool(x86_prefixes) == (isa != "baseline")
        assert all((flag == "-Xarch_x86_64") == is_universal for flag in x86_prefixes)
