#!/usr/bin/env bash
# Every test, the kernels on each instruction set, and conformance with oneDNN on and off.
source ci/common.sh
# Workers share the cores, so their idle threads must sleep.
export OMP_WAIT_POLICY=passive
test_kernels $isas
TF_ENABLE_ONEDNN_OPTS=0 "$bin/pytest" -q tests/conformance -m "tensorflow and not slow"
TF_ENABLE_ONEDNN_OPTS=1 "$bin/pytest" -q -n 2 --dist loadfile --ignore tests/kernels
