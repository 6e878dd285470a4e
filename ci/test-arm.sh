#!/usr/bin/env bash
# The kernel tests on aarch64 under QEMU, and a check of the inner loops' code, for each compiler in
# $COMPILERS. Python is kept in $2/env-arm, and further arguments go to pytest.
# Needs qemu-user, aarch64-linux-gnu-gcc, Clang, LLD, LLVM and micromamba. LLVM_SUFFIX=-19 picks
# clang-19 and its tools.
source ci/common.sh
mkdir -p "$2"
environment=$(cd "$2" && pwd)/env-arm
version=$("$bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
python=$environment/bin/emulated-python

if [ ! -e "$python" ]; then
    micromamba create --yes --quiet --prefix "$environment" --platform linux-aarch64 \
        --channel conda-forge "python=$version"
    "$bin/pip" install --quiet --target "$environment/lib/python$version/site-packages" --upgrade \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all: \
        --constraint <(sed 's/\[.*\]//' ci/requirements.txt) \
        hypothesis ml_dtypes numpy psutil pytest pytest-xdist scipy threadpoolctl tqdm
    # It gives its own path as Python's, so that child processes are emulated too.
    cat >"$python" <<'SCRIPT'
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "$0" "${0%/*}/python3" "$@"
SCRIPT
    chmod +x "$python"
fi

for compiler in ${COMPILERS:-gcc clang}; do
    case $compiler in
    gcc) cc=aarch64-linux-gnu-gcc linker= ;;
    clang) cc="clang${LLVM_SUFFIX:-} --target=aarch64-linux-gnu" linker=-fuse-ld=lld ;;
    *) echo "The compilers are gcc and clang, not $compiler" >&2 && exit 2 ;;
    esac
    _PYTHON_HOST_PLATFORM=linux-aarch64 CC=$cc \
        LDSHARED="$cc $linker -shared" build_separately "arm-$compiler"
    library=$PWD/build/arm-$compiler/lib
    cp -r "$bin"/../lib/*/site-packages/voxwin-*.dist-info "$library"
    "$bin/python" -m benchmarks.inner_loops "$library/voxwin/_kernels_baseline.abi3.so"
    PYTHONPATH=$library "$python" -m pytest -q -n auto tests/kernels "${@:3}"
done
