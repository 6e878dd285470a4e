#!/usr/bin/env bash
# Checks $2 random cases, shared between the instruction sets.
source ci/common.sh
count=$(wc -w <<<"$isas")
case_count=$((($2 + count - 1) / count))
first=1000000
for isa in $isas; do
    echo VOXWIN_ISA="$isa" "$bin/python" tests/kernel_cases.py $case_count $first
    first=$((first + case_count))
done | xargs -L 1 -P 0 env
