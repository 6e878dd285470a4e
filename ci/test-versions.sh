#!/usr/bin/env bash
# The tests on the releases that $2 names in create-environment.sh. The environment is kept in
# $3/env-$2. Further arguments go to pytest, in place of the selection below.
source ci/common.sh
environment=$3/env-$2
ci/create-environment.sh "$bin" "$2" "$environment"
"$environment/bin/pip" list 2>/dev/null | grep -iE '^(numpy|torch|tensorflow|keras|dask|monai) '
case $2 in
monai) selection=(tests/pytorch/test_{monai,sliding_window}.py) ;;
python3.15)
    selection=(tests/{core,graph,kernels,pytorch,test_command.py,conformance/test_ndimage.py})
    selection+=(--ignore=tests/core/test_{aliasing,map_patches_outputs}.py) # They import h5py.
    selection+=(--deselect=tests/pytorch/test_capture.py::test_onnx_export_matches_eager)
    ;;
*) selection=(tests) ;;
esac
[ "$2" = monai ] || selection+=(-n 2 --dist loadfile)
[ $# -le 3 ] || selection=("${@:4}")
OMP_WAIT_POLICY=passive "$environment/bin/python" -m pytest -q "${selection[@]}"
