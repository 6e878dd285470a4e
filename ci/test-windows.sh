#!/usr/bin/env bash
# The tests on a Windows build, under Wine. The environment is kept in $2/env-windows. Further
# arguments go to pytest, in place of the runs below.
source ci/common.sh
ci/install-windows.sh "$bin" "$2"
environment=$2/env-windows
python() { ci/wine.sh "$environment" "$@"; }
# What Wine itself cannot do, with or without voxwin.
unsupported_by_wine=(
    # It delivers no Ctrl-Break.
    "tests/test_command.py::test_console_events_reach_the_program[1-SIGBREAK]"
    # Gloo's sends time out.
    tests/pytorch/test_processes.py::test_distributed_data_parallel
    # A Dask cluster waits for ever for the coarse ticks of Windows' clock.
    tests/core/test_dask.py::test_results_match_on_distributed_cluster
    tests/core/test_process.py::test_zarr_example_matches_in_memory_result
)
pytest() { python -m pytest -q -p no:cacheprovider "${unsupported_by_wine[@]/#/--deselect=}" "$@"; }
unset PYTHONPATH

actual=$(python -c 'from voxwin.runtime import isa; print(*isa.SUPPORTED, end="")')
if [ "$actual" != "$isas" ]; then
    echo "The Windows build runs '$actual', and the Linux build '$isas'" >&2 && exit 1
fi

# Workers share the cores, so their idle threads must sleep.
export OMP_WAIT_POLICY=passive
if [ $# -gt 2 ]; then
    pytest "${@:3}"
    exit
fi
# Each process takes long to import a framework here, so each suite has one, and the next suite
# starts as a core comes free. Of the other instruction sets, only what differs is tested.
failures=$(mktemp)
trap 'rm "$failures"' EXIT
start_suite() {
    [ "$(jobs -pr | wc -l)" -lt "$(nproc)" ] || wait -n || true
    (
        report=$(pytest "$@") || echo "Failed: $*" >>"$failures"
        printf '%s\n' "On ${VOXWIN_ISA:-${isas%% *}}: $*" "$report"
    ) &
}
start_suite tests/pytorch
start_suite tests/kernels
start_suite tests/tf
start_suite tests/core tests/graph
start_suite tests/test_command.py -m ""
for isa in $(cut -s -d " " -f 2- <<<"$isas"); do
    VOXWIN_ISA=$isa start_suite tests/kernels/test_{activations,conversions,fuzz}.py
done
wait
! grep . "$failures"
