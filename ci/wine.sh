#!/usr/bin/env bash
# Runs the Windows Python of the environment $1, which install-windows.sh makes, on the other arguments.
set -euo pipefail
environment=$(realpath "$1")
export WINEPREFIX=$environment/wine WINEDEBUG=-all
# Wine's C runtime lacks functions that NumPy calls. Microsoft's own comes with this Python.
export WINEDLLOVERRIDES='ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b'
# PyTorch's OpenMP runtime asks for a map of the cores that Wine does not have.
export KMP_AFFINITY=disabled
# The packages are installed without bytecode, which Python must be free to add.
unset PYTHONDONTWRITEBYTECODE
# Under Wine, Python's standard streams work only as pipes. Wine's services keep the first program's
# stderr open until the last program ends, so nothing may wait for that one.
[ -p /dev/stdin ] || exec < <(:)
wine "$environment/venv/Scripts/python.exe" "${@:2}" 2> >(cat >&2) | cat
