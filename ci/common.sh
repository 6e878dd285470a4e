# Sourced by the scripts here. Their first argument is the virtual environment's bin directory.
set -euo pipefail
# Test processes share the cores, where OpenBLAS's waiting threads would take half the time.
export OPENBLAS_NUM_THREADS=1
bin=$(cd "$1" && pwd)
isas=$("$bin/python" -c 'from voxwin.runtime import isa; print(*isa.SUPPORTED)')

# Build the whole package in build/$1, under the CC and CFLAGS of the moment.
build_separately() {
    rm -rf "build/$1"
    "$bin/python" setup.py --quiet build --build-lib "build/$1/lib" --build-temp "build/$1/temp"
}

test_kernels() {
    for isa in "$@"; do
        echo "Kernel tests on $isa"
        VOXWIN_ISA=$isa "$bin/pytest" -q -n auto tests/kernels
    done
}
