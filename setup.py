"""Builds the one kernel source once for each instruction set."""

import importlib.resources
import os
import re
import subprocess
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PLATFORM = sysconfig.get_platform()
# One wheel serves every Python from 3.14 on. A free-threaded one has another ABI.
USES_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


def get_architectures() -> set[str]:
    """The architectures of each extension module. Only macOS modules can have several."""
    requested = re.findall(r"-arch\s+(\S+)", os.environ.get("ARCHFLAGS", ""))
    if requested and PLATFORM.startswith("macosx"):
        return set(requested)
    machine = PLATFORM.rpartition("-")[2]
    return {"universal2": {"arm64", "x86_64"}, "amd64": {"x86_64"}}.get(machine, {machine})


def make_x86_flags(*flags: str) -> list[str]:
    """A universal wheel needs an arm64 slice in every module, but loads only the baseline's."""
    prefix = ["-Xarch_x86_64"] if len(get_architectures()) > 1 else []
    return [argument for flag in flags for argument in (*prefix, flag)]


ISA_FLAGS: dict[str, list[str]] = {"baseline": []}
if "x86_64" in get_architectures():
    ISA_FLAGS["avx2"] = make_x86_flags("-mavx2", "-mfma", "-mf16c")
    ISA_FLAGS["avx512"] = make_x86_flags(
        "-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"
    )

COMMON_FLAGS = [
    *os.environ.get("VOXWIN_OPTIMIZE", "-O3 -g0").split(),
    "-ffp-contract=fast",
    "-Wno-unused-function",
    # Loops are vectorized by hand; auto-vectorization only adds prologues and build time.
    "-fno-tree-vectorize",
    # Microkernels take their register blocking as arguments, which inlining makes constants.
    "-DCYTHON_INLINE=inline __attribute__((always_inline))",
]
if USES_STABLE_ABI:
    COMMON_FLAGS.append("-DPy_LIMITED_API=0x030E0000")
# Loops over registers must unroll in full, or their arrays stay in memory. A function that is not
# marked inline keeps its own registers.
CLANG_FLAGS = [
    *("-mllvm", "-unroll-threshold=3000"),
    "-finline-hint-functions",
    # Loops over a window's taps are too short to benefit from runtime unrolling.
    *("-mllvm", "-unroll-runtime=false"),
]
GCC_FLAGS = [
    "--param=max-completely-peeled-insns=4000",
    "--param=max-completely-peel-times=24",
    "--param=max-peel-branches=256",
    "-fno-inline-functions-called-once",
    # On Arm it would load all of a GEMM step's operands first, and spill sums to hold them.
    "-fno-schedule-insns",
]
WINDOWS_FLAGS = [
    "--target=x86_64-w64-windows-gnu",
    # On other platforms, Python's CFLAGS supply these.
    *("-fwrapv", "-DNDEBUG"),
    # Python's headers define it only for Microsoft's compiler.
    "-DMS_WIN64",
]
WINDOWS_LINK_FLAGS = [
    # The kernels need no start-up code, and link straight to the DLLs that Windows has.
    *("-lldmingw", "-dll", "-noentry", "-auto-import:no"),
    "-alternatename:___chkstk_ms=__chkstk",
]
WINDOWS_LIBRARIES = ["ucrtbase.dll", "kernel32.dll", "ntdll.dll"]


def make_extension(isa: str) -> Extension:
    extension = Extension(
        f"voxwin._kernels_{isa}",
        ["src/_kernels.pyx"],
        libraries=["m"],
        include_dirs=["src/kernels/runtime"],
        depends=[str(path) for path in Path("src/kernels").rglob("*.*")],
        extra_compile_args=COMMON_FLAGS + ISA_FLAGS[isa],
        py_limited_api=USES_STABLE_ABI,
    )
    return cythonize([extension], build_dir=f"build/cython/{isa}")[0]


class ParallelBuild(build_ext):
    def initialize_options(self) -> None:
        super().initialize_options()
        self.parallel = os.cpu_count()

    def is_clang(self) -> bool:
        version = subprocess.check_output([*self.compiler.compiler_so, "--version"], text=True)
        return "clang" in version

    def build_extensions(self) -> None:
        for extension in self.extensions:
            extension.extra_compile_args += CLANG_FLAGS if self.is_clang() else GCC_FLAGS
        super().build_extensions()


class WindowsBuild(ParallelBuild):
    """MSVC lacks vector extensions, so this uses the Clang, LLD and C headers of ``ziglang``.

    They are called directly. ``zig cc`` would first build a C runtime, and cannot run under Wine.
    """

    def is_clang(self) -> bool:
        return True

    def build_extension(self, extension: Extension) -> None:
        if PLATFORM != "win-amd64":
            raise SystemExit(f"On Windows voxwin needs a Python for x86-64, and this is {PLATFORM}")
        zig = Path(str(importlib.resources.files("ziglang")))
        object_file = Path(self.build_temp, f"{extension.name}.obj")
        module = Path(self.get_ext_fullpath(extension.name))
        for path in object_file, module:
            path.parent.mkdir(parents=True, exist_ok=True)

        headers = [zig / "lib/include", zig / "lib/libc/include/any-windows-any"]
        command = [zig / "zig.exe", "clang", "-c", *extension.sources, "-o", object_file]
        command += ["-nostdinc", *(f"-isystem{directory}" for directory in headers)]
        command += [f"-I{directory}" for directory in extension.include_dirs + self.include_dirs]
        subprocess.check_call([*command, *WINDOWS_FLAGS, *extension.extra_compile_args])

        command = [zig / "zig.exe", "lld-link", object_file, f"-out:{module}", *WINDOWS_LINK_FLAGS]
        command += [f"-libpath:{directory}" for directory in self.library_dirs]
        version = "3" if USES_STABLE_ABI else f"{sysconfig.get_config_var('py_version_nodot')}t"
        command += [f"python{version}.lib"]
        command += [Path(os.environ["SYSTEMROOT"], "System32", name) for name in WINDOWS_LIBRARIES]
        subprocess.check_call(command)


setup(
    ext_modules=[make_extension(isa) for isa in ISA_FLAGS],
    cmdclass={"build_ext": WindowsBuild if PLATFORM.startswith("win") else ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": USES_STABLE_ABI and "cp314"}},
)
