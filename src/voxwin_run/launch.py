"""Starts the program, in an environment where each of its interpreters runs ``startup``."""

import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from voxwin_run import counters


def launch_program(command: list[str], fuse: bool) -> NoReturn:
    directory = Path(tempfile.mkdtemp(prefix="voxwin-run-")).absolute()
    search_path = [str(Path(__file__).absolute().with_name("site")), os.environ.get("PYTHONPATH")]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, search_path)),
        VOXWIN_RUN_PREFIX=os.path.realpath(sys.prefix),
        VOXWIN_RUN_TALLY=str(directory),
        VOXWIN_RUN_PID=str(os.getpid()),
        VOXWIN_RUN_FUSE="1" if fuse else "0",
    )
    # Huge pages reduce page faults in native ops. So would disabling heap trimming, but that
    # fragments the heap and raises a U-Net's peak memory by 40%. PyTorch warns if THP is missing.
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if sys.platform == "win32":
        # Windows has no exec. The program also receives console events, and handles them.
        for event in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(event, lambda *_: None)
        status = subprocess.call(command, close_fds=False)
        counters.write_report(directory)
        sys.exit(status - 2**32 if status >= 2**31 else status)  # Python exits with a C long.
    else:
        # The program takes over this process, and with it the streams, signals and exit status.
        _spawn_monitor(directory)
        os.execv(command[0], command)


if sys.platform != "win32":

    def _spawn_monitor(directory: Path) -> None:
        """Write the report if the program is killed, or exits without running its exit handlers."""
        read_fd, write_fd = os.pipe()
        os.set_inheritable(write_fd, True)
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            # Double fork in a new session, so neither the program's wait() nor Ctrl-C reaches it.
            os.setsid()
            if os.fork() == 0:
                for descriptor in {0, 1, write_fd} - {read_fd}:
                    os.closerange(descriptor, descriptor + 1)
                # A daemon that the program started may hold the pipe long after its report.
                while directory.exists():
                    if select.select([read_fd], [], [], 1)[0]:
                        counters.write_report(directory)
                        break
        finally:
            os._exit(0)
