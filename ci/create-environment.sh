#!/usr/bin/env bash
# Creates or updates the virtual environment $3, which runs the checkout on other releases of its
# dependencies. $2 chooses them:
#   floor       the oldest that pyproject.toml allows
#   newest      the newest that it allows
#   python3.15  the newest on that Python, for which TensorFlow, h5py and ONNX Runtime have no build
#   monai       MONAI and the newest PyTorch that it takes
#   benchmarks  the same, with every other pinned package
source ci/common.sh
environment=$3 python=$bin/python upgrade=
list_declared() {
    "$bin/python" -c '
import itertools, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
print(*itertools.chain(project["dependencies"], *project["optional-dependencies"].values()), sep="\n")'
}
list_tools() {
    sed -E '/^(#|tensorflow|build|cython-lint|mypy|ruff)/d; s/==.*//' ci/requirements.txt
}
case $2 in
floor) requirements=$(list_declared | sed 's/>=/==/' && list_tools) ;;
newest) requirements=$(list_declared && list_tools) upgrade=--upgrade ;;
python3.15)
    requirements=$({ list_declared && list_tools; } | grep -vE '^(tensorflow|keras|tf2onnx|onnx|h5py|numpy<)')
    python=$2 upgrade=--upgrade
    # pyenv would otherwise offer only the release in .python-version.
    export PYENV_VERSION=${2#python}
    ;;
monai)
    tools='^(hypothesis|ml_dtypes|numpy|psutil|pytest|scipy|threadpoolctl|tqdm)=='
    requirements=$(grep -E "$tools" ci/requirements.txt && cat ci/requirements-monai.txt)
    ;;
benchmarks) requirements=$(grep -v '^torch==' ci/requirements.txt && cat ci/requirements-monai.txt) ;;
*) echo "The versions must be floor, newest, python3.15, monai or benchmarks, got $2" >&2 && exit 2 ;;
esac

[ -d "$environment" ] || "$python" -m venv "$environment"
"$environment/bin/pip" install --quiet $upgrade --requirement <(echo "$requirements")
# The kernels use the stable ABI and no NumPy headers, so the checkout's build serves every
# environment. The metadata registers the backend of torch.compile.
cp -r "$bin"/../lib/*/site-packages/{__editable__*voxwin*,voxwin-*.dist-info} \
    "$("$environment/bin/python" -c 'import site; print(site.getsitepackages()[0])')"
