#!/usr/bin/env bash
# The kernel tests and random cases under AddressSanitizer and UBSan. Needs GCC on Linux.
source ci/common.sh
sanitizers="-fsanitize=address,undefined -fno-sanitize-recover=all"
# Cython's variables last for their whole function, and marking inlined scopes slows the GEMM.
sanitizers+=" -fno-sanitize-address-use-after-scope"
# Python's own flags define signed overflow, which would hide it from UBSan.
CC=gcc CFLAGS="$sanitizers -fno-wrapv" LDFLAGS=$sanitizers VOXWIN_OPTIMIZE="-O1 -g1" build_separately sanitize
# GCC 13 misaligns AVX-512 vectors on the separate stack that finds uses after a return.
export PYTHONPATH=$PWD/build/sanitize/lib ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0
LD_PRELOAD=$(gcc -print-file-name=libasan.so)
export LD_PRELOAD
test_kernels $isas
# A read past a buffer's end changes no result, so `make fuzz` cannot see one.
ci/fuzz.sh "$bin" 20000
