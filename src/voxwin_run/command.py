"""The command line."""

import argparse
import sys

from voxwin_run import launch, programs


def main() -> None:
    parser = argparse.ArgumentParser(
        "voxwin", description="With no arguments, print the version, instruction set and threads."
    )
    run_parser = parser.add_subparsers(dest="action").add_parser(
        "run",
        usage="voxwin run [--fuse] (TOOL | SCRIPT | -m MODULE) [ARGS...]",
        help="run a PyTorch program on voxwin's kernels",
        description="Run an unmodified Python tool, script or module, and the Python processes that"
        " it starts, with PyTorch's CPU convolutions, pools, norms and upsampling on voxwin.",
        allow_abbrev=False,
    )
    run_parser.add_argument(
        "--fuse", action="store_true", help="also fuse the networks called without gradients"
    )
    own_arguments, command = _split_arguments(sys.argv[1:])
    options = parser.parse_args(own_arguments)
    if options.action is None:
        _print_info()
    elif command in ([], ["-m"]):
        run_parser.error("name a Python tool, a script or -m MODULE")
    else:
        try:
            launch.launch_program(programs.resolve_command(command), fuse=options.fuse)
        except programs.CommandError as error:
            run_parser.exit(error.status, f"voxwin run: {error}\n")


def _split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split voxwin's arguments from the program's, which argparse must not parse."""
    for index, argument in enumerate(arguments[1:], 1):
        if argument == "--":
            return arguments[:index], arguments[index + 1 :]
        if argument == "-m" or not argument.startswith("-"):
            return arguments[:index], arguments[index:]
    return arguments, []


def _print_info() -> None:
    from importlib.metadata import version

    from voxwin.runtime import isa, threads

    print(f"voxwin {version('voxwin')}")
    print(f"instruction set: {isa.NAME} (this CPU runs {', '.join(isa.SUPPORTED)})")
    print(f"threads: {threads.get_num_threads()}")
