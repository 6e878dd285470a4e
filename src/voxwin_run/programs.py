"""Finds the program that a command names, and checks that it runs in this environment."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

# The shell's exit statuses.
CANNOT_RUN, NOT_FOUND = 126, 127

_PYTHON = re.compile(r"python[\d.]*[tw]?(\.exe)?", re.IGNORECASE)
# Installers wrap a tool in an .exe on Windows, and in this shell stub when Python's path is long.
_WRAPPED_TOOL = re.compile(rb"MZ|#!/bin/sh\n'''exec'")
_SCRIPT_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz")
_SCRIPT_DIRECTORIES = [
    sysconfig.get_path("scripts", sysconfig.get_preferred_scheme(kind))
    for kind in (("prefix", "user") if sys.prefix == sys.base_prefix else ("prefix",))
]


class CommandError(Exception):
    def __init__(self, message: str, status: int = CANNOT_RUN) -> None:
        super().__init__(message)
        self.status = status


def resolve_command(command: list[str]) -> list[str]:
    """Return ``command`` prefixed with the full path of the executable that runs it."""
    name, *arguments = command
    if name == "-m" or _is_script(name):
        return [sys.executable, *command]
    path = _find_executable(name) or name
    if not os.path.isfile(path):
        raise CommandError(f"{name}: no such command or file", NOT_FOUND)
    if _PYTHON.fullmatch(Path(path).name):
        _check_environment(path, path)
        return [path, *arguments]
    try:
        with open(path, "rb") as file:
            header = file.read(4096)
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror}") from None
    if _WRAPPED_TOOL.match(header):
        if Path(path).resolve().parent in [Path(f).resolve() for f in _SCRIPT_DIRECTORIES]:
            return [path, *arguments]
        if not header.startswith(b"MZ") or _has_script(path):
            raise _make_environment_error(path, str(Path(path).parent))
    python, *options = _parse_shebang(path, header)
    _check_environment(path, python)
    # pipx passes -E, under which Python would ignore PYTHONPATH.
    return [python, *(option for option in options if option != "-E"), path, *arguments]


def _is_script(name: str) -> bool:
    if os.path.isdir(name):
        return os.path.isfile(os.path.join(name, "__main__.py")) and not _find_executable(name)
    return name.endswith(_SCRIPT_SUFFIXES) and os.path.isfile(name)


def _has_script(exe: str) -> bool:
    """pip appends a tool's script to its .exe as an archive, and conda puts it alongside."""
    return zipfile.is_zipfile(exe) or os.path.isfile(f"{os.path.splitext(exe)[0]}-script.py")


def _find_executable(name: str) -> str | None:
    """Search this environment before ``PATH``, since it need not be activated."""
    own_directories = [
        _SCRIPT_DIRECTORIES[0],
        os.path.dirname(sys.executable),
    ]  # They differ on Windows.
    return shutil.which(name, path=os.pathsep.join([*own_directories, *os.get_exec_path()]))


def _parse_shebang(path: str, header: bytes) -> list[str]:
    """Return the interpreter and the options of a file's ``#!`` line."""
    tokens = os.fsdecode(header[2:].partition(b"\n")[0]).split() if header.startswith(b"#!") else []
    if tokens and Path(tokens[0]).name == "env":
        tokens = tokens[2:] if tokens[1:2] == ["-S"] else tokens[1:]
    if not tokens or not _PYTHON.fullmatch(Path(tokens[0]).name):
        raise CommandError(
            f"{path} is not a Python program. If it starts one, put `voxwin run` before that."
        )
    return [_find_executable(tokens[0]) or tokens[0], *tokens[1:]]


def _check_environment(path: str, python: str) -> None:
    if python == sys.executable:
        return
    # Query the interpreter: environments share one binary, and some are behind a shim.
    # It writes bytes, since on Windows a pipe and a path have different encodings.
    code = "import os, sys; os.write(1, getattr(os, 'fsencode', str)(sys.prefix))"
    query = [python, "-E", "-c", code]
    try:
        result = subprocess.run(query, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CommandError(f"{path} needs {python}, which does not start") from error
    prefix = os.fsdecode(result.stdout)
    if os.path.realpath(prefix) != os.path.realpath(sys.prefix):
        raise _make_environment_error(path, prefix)


def _make_environment_error(path: str, prefix: str) -> CommandError:
    return CommandError(
        f"{path} belongs to another environment ({prefix}), and this voxwin to {sys.prefix}."
        " Install voxwin there, and use that one."
    )
