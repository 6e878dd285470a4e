#!/usr/bin/env bash
# Installs the last commit outside the checkout, from an sdist, a wheel and a git URL. Linux only.
source ci/common.sh
repo=$PWD
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
git clone --quiet "$repo" source
"$bin/python" -m build --outdir dist source >build.log

create_environment() {
    "$bin/python" -m venv "$1"
    "$1/bin/pip" install --quiet "${@:2}"
}
run_smoke_test() { "$1/bin/python" "$repo/ci/smoke.py" "${@:2}"; }

create_environment tools auditwheel patchelf
PATH=$work_directory/tools/bin:$PATH auditwheel repair --wheel-dir repaired dist/*.whl

# Nothing is pinned, so each gets what pip picks for a user today.
wheel=$(echo dist/*.whl)
create_environment with-numpy "$wheel"
create_environment with-torch "${wheel}[torch]"
create_environment with-tensorflow "${wheel}[tensorflow]"
for package in dist/*.tar.gz "git+file://$repo" dist/*.whl repaired/*.whl; do
    echo "From $package"
    rm -rf wheels
    with-numpy/bin/pip wheel --quiet --no-deps --wheel-dir wheels "$package"
    for framework in numpy torch tensorflow; do
        "with-$framework/bin/pip" uninstall --quiet --yes voxwin 2>/dev/null
        "with-$framework/bin/pip" install --quiet wheels/*.whl
        run_smoke_test "with-$framework" "$framework"
    done
    run_smoke_test with-torch torch --framework-first
done
