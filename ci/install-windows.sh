#!/usr/bin/env bash
# Builds the working tree under Wine as a Windows user would, and installs it in $2/env-windows.
# Needs Wine, Clang, LLD and micromamba. LLVM_SUFFIX=-19 picks clang-19.
source ci/common.sh
environment=$(realpath -m "$2/env-windows")
python() { ci/wine.sh "$environment" "$@"; }
export WINEPREFIX=$environment/wine WINEDEBUG=-all

if [ ! -e "$environment/venv/Scripts/pip.exe" ]; then
    rm -rf "$environment"
    micromamba create --quiet --yes --prefix "$environment/python" --platform win-64 \
        --channel conda-forge "python=$(cat .python-version)"
    # On Linux micromamba puts pip in lib, which Windows could not tell from Python's own Lib.
    rm -rf "$environment"/python/{lib,bin}
    # Wine 8 aborts in WMI queries and in CopyFile2. Python uses each only where it is present.
    rm "$environment/python/DLLs/_wmi.pyd"
    sed -i 's/hasattr(_winapi, "CopyFile2")/False/' "$environment/python/Lib/shutil.py"
    wine winecfg -v win10
    # Extensions written in Rust import ProcessPrng, which Wine 8 has only under an older name.
    "clang${LLVM_SUFFIX:-}" --target=x86_64-windows-msvc -fuse-ld=lld -shared -nostdlib -x c /dev/null \
        -Wl,-noentry,-noimplib,-export:ProcessPrng=advapi32.SystemFunction036 \
        -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
    : | wine "$environment/python/python.exe" -m venv "$environment/venv" 2>&1 | cat
fi

requirements=$(grep -vE '^(#|build|cython-lint|mypy|ruff)' ci/requirements.txt)
if [ "$requirements" != "$(cat "$environment/installed.txt" 2>/dev/null)" ]; then
    echo "$requirements" >"$environment/requirements.txt"
    python -m pip install --quiet --no-compile --requirement "$environment/requirements.txt"
    mv "$environment"/{requirements,installed}.txt
fi

list_sources() {
    git ls-files -z --cached --others --exclude-standard -- \
        src adapters setup.py pyproject.toml MANIFEST.in README.md LICENSE
}
digest=$(list_sources | xargs -0 sha256sum | sha256sum)
if [ "$digest" != "$(cat "$environment/built.txt" 2>/dev/null)" ]; then
    copy="$environment/a clone"
    rm -rf "$copy" "$environment/built.txt"
    mkdir "$copy"
    list_sources | xargs -0 cp --parents --target-directory "$copy"
    python -m pip install --quiet --no-deps --force-reinstall "$copy"
    echo "$digest" >"$environment/built.txt"
fi
