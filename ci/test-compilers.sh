#!/usr/bin/env bash
# Tests a Clang build, and cross-builds for both Macs. Needs Clang, LLD and LLVM's tools.
source ci/common.sh
clang=clang${LLVM_SUFFIX:-}
ci/build-for-macs.sh "$bin"
CC=$clang LDSHARED="$clang -shared" build_separately clang
PYTHONPATH=$PWD/build/clang/lib test_kernels $isas
