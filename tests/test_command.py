"""End-to-end tests of the ``voxwin`` command."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest

VOXWIN = [sys.executable, "-m", "voxwin"]
RUN = [*VOXWIN, "run"]
NO_TORCH = "voxwin ran no calls: the program never imported torch\n"
CONVOLVE = """
def convolve(calls):
    import torch
    for _ in range(calls):
        torch.conv3d(torch.ones(1, 16, 16, 16, 16), torch.ones(16, 16, 3, 3, 3))
"""

windows_only = pytest.mark.skipif(os.name != "nt", reason="needs a Windows console or .exe files")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, fork or #! lines")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Each test runs in its own directory, and must leave no temporary file."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.chdir(tmp_path)
    yield
    assert not list((tmp_path / "temporary").glob("voxwin*"))


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    builder = venv.EnvBuilder(symlinks=os.name == "posix")
    builder.create(directory := tmp_path_factory.mktemp("größe"))
    return builder.ensure_directories(directory).env_exe


def write_script(name, *parts):
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, parts)), "utf-8", newline="\n")
    path.chmod(0o755)
    return str(path)


def run_command(*command, stdin="", **variables):
    environment = os.environ | variables
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=environment, timeout=300
    )


def prepend_path(variable, entry):
    return {variable: os.pathsep.join(filter(None, [entry, os.environ.get(variable)]))}


def test_no_arguments_prints_version_isa_and_threads():
    assert re.fullmatch(
        r"voxwin \S+\ninstruction set: .*\nthreads: \d+\n", run_command(*VOXWIN).stdout
    )


def test_console_script_does_not_import_numpy():
    code = "import sys, voxwin_run.command; print('numpy' in sys.modules)"
    assert run_command(sys.executable, "-c", code).stdout == "False\n"


@pytest.mark.parametrize(
    "command, reference",
    [
        (["package/probe.py"], None),
        (["--fuse", "--", "package/probe.py"], ["package/probe.py"]),
        (["-m", "package.probe"], None),
        (["package"], None),
        (["python", "package/probe.py"], ["package/probe.py"]),
        pytest.param(["tool"], ["{directory}/bin/tool"], marks=posix_only),
        pytest.param(["bin/tool-from-pipx"], None, marks=posix_only),
        pytest.param(["bin/tool-by-env"], None, marks=posix_only),
    ],
)
def test_run_preserves_argv_path_streams_and_exit_status(command, reference):
    probe = """
        import json, sys
        loaded = [name for name in ("numpy", "torch", "voxwin") if name in sys.modules]
        spec = __spec__ and __spec__.name
        print(json.dumps([sys.argv, sys.path, __name__, __file__, spec, loaded, input()]))
        print("to stderr", file=sys.stderr)
        sys.exit(7)
    """
    write_script("package/probe.py", probe)
    write_script("package/__main__.py", probe)
    write_script("bin/tool", f"#!{sys.executable}", probe)
    write_script("bin/tool-from-pipx", f"#!{sys.executable} -E", probe)
    write_script("bin/tool-by-env", "#!/usr/bin/env python3", probe)
    arguments = ["--fuse", "--", "-h", "", "two words", "$HOME; *", "größe"]
    reference = [argument.format(directory=Path.cwd()) for argument in reference or command]
    expected = run_command(sys.executable, *reference, *arguments, stdin="typed")
    result = run_command(
        *RUN, *command, *arguments, stdin="typed", **prepend_path("PATH", str(Path.cwd() / "bin"))
    )
    assert json.loads(result.stdout) == json.loads(expected.stdout)
    assert (result.returncode, result.stderr) == (7, "to stderr\n" + NO_TORCH)


def test_run_finds_a_tool_in_an_inactive_environment():
    result = run_command(*RUN, "pytest", "--version", PATH="")
    assert result.returncode == 0 and pytest.__version__ in result.stdout + result.stderr
    assert result.stderr.endswith(NO_TORCH)


def test_run_preserves_the_traceback():
    script = write_script("fails.py", "1 / 0")
    result, expected = run_command(*RUN, script), run_command(sys.executable, script)
    assert (result.returncode, result.stderr) == (1, expected.stderr + NO_TORCH)


def test_run_reports_after_exit_without_handlers():
    result = run_command(*RUN, write_script("exits.py", "import os; os._exit(5)"))
    assert (result.returncode, result.stderr) == (5, NO_TORCH)


@posix_only
@pytest.mark.parametrize("send", ["kill", "killpg"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL", "SIGUSR1"])
def test_run_delivers_signals_to_the_program(name, send):
    script = """
        import signal, sys, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(9))
        print("ready", flush=True)
        # Python handles a signal that arrives just before a sleep only when the sleep ends.
        for _ in range(2000):
            time.sleep(0.05)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(
        [*RUN, write_script("waits.py", script)], **pipes, start_new_session=True
    )
    assert process.stdout.readline() == "ready\n"
    getattr(os, send)(process.pid, signal.Signals[name])
    errors = process.communicate(timeout=50)[1]
    assert process.returncode == (9 if name == "SIGUSR1" else -signal.Signals[name])
    assert errors.endswith(NO_TORCH) and errors.count("voxwin ran") == 1


@windows_only
@pytest.mark.parametrize("event, name", [(0, "SIGINT"), (1, "SIGBREAK")])
def test_console_events_reach_the_program(event, name):
    script = f"""
        import ctypes, signal, sys, time
        signal.signal(signal.{name}, lambda *_: sys.exit(9))
        ctypes.windll.kernel32.GenerateConsoleCtrlEvent({event}, 0)
        for _ in range(300):
            time.sleep(0.1)
    """
    console_options = {"creationflags": subprocess.CREATE_NO_WINDOW, "stdin": subprocess.DEVNULL}
    command = [*RUN, write_script("waits.py", script)]
    result = subprocess.run(command, capture_output=True, text=True, **console_options)
    assert (result.returncode, result.stderr) == (9, NO_TORCH)


@windows_only
def test_run_propagates_a_crash_exit_status():
    script = write_script("crashes.py", "import os; os._exit(0xC0000005 - 2**32)")
    assert run_command(*RUN, script).returncode == 0xC0000005


def test_run_error_names_a_non_ascii_environment_path(other_python):
    result = run_command(*RUN, other_python, "-V", PYTHONIOENCODING="ascii")
    assert f"({Path(other_python).parents[1]})".replace("öß", r"\xf6\xdf") in result.stderr


@posix_only
def test_run_adds_no_child_process_to_the_program():
    assert (
        "ChildProcessError"
        in run_command(*RUN, write_script("waits.py", "import os; os.wait()")).stderr
    )


@pytest.mark.parametrize("body", ["MARK = 'mine'", "import missing_module"])
def test_run_executes_the_user_sitecustomize(body):
    write_script("custom/sitecustomize.py", body)
    script = write_script("shows.py", "import sys; print(sys.modules.get('sitecustomize'))")
    variables = prepend_path("PYTHONPATH", str(Path.cwd() / "custom"))
    result, expected = (
        run_command(*RUN, script, **variables),
        run_command(sys.executable, script, **variables),
    )
    assert result.stdout == expected.stdout and result.stderr.endswith(expected.stderr + NO_TORCH)


def test_run_preserves_the_user_huge_page_setting():
    code = "import os; print(os.environ['THP_MEM_ALLOC_ENABLE'])"
    assert run_command(*RUN, "python", "-c", code, THP_MEM_ALLOC_ENABLE="0").stdout == "0\n"


def test_run_reports_isolated_mode_as_the_reason():
    assert "-I" in run_command(*RUN, "python", "-I", "-c", "pass").stderr


@pytest.mark.parametrize(
    "command, status, message",
    [
        ([], 2, "name a Python tool"),
        (["-m"], 2, "name a Python tool"),
        (["--fast", "x.py"], 2, "unrecognized arguments: --fast"),
        (["no-such-tool"], 127, "no-such-tool: no such command or file"),
        (["missing.py"], 127, "missing.py: no such command or file"),
        (["./shell"], 126, "is not a Python program"),
        pytest.param(["ls"], 126, "is not a Python program", marks=posix_only),
        pytest.param(["cmd"], 126, "is not a Python program", marks=windows_only),
        pytest.param(["./copied.exe"], 126, "belongs to another environment", marks=windows_only),
        pytest.param(["./foreign"], 126, "belongs to another environment", marks=posix_only),
        (["./wrapped"], 126, "belongs to another environment"),
        (["{python}", "-V"], 126, "belongs to another environment"),
        (["./stale"], 126, "needs /gone/python, which does not start"),
    ],
)
def test_run_rejects_an_invalid_command(command, status, message, other_python):
    write_script("shell", "#!/bin/sh\necho ran")
    write_script("foreign", f"#!{other_python}\nprint('ran')")
    write_script("wrapped", f"#!/bin/sh\n'''exec' {other_python} \"$0\"\n' '''\nprint('ran')")
    shutil.copy(shutil.which("pytest", path=sysconfig.get_path("scripts")), "copied.exe")
    write_script("stale", "#!/gone/python\nprint('ran')")
    result = run_command(*RUN, *(argument.format(python=other_python) for argument in command))
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr and "Traceback" not in result.stderr


def test_run_does_not_affect_a_child_in_another_environment(other_python):
    write_script("child/torch.py", "")
    code = "import sys, torch; print(sys.path, [m for m in sys.modules if 'voxwin' in m])"
    child = [other_python, write_script("child/child.py", code)]
    parent = write_script(
        "parent.py", "import subprocess, sys; subprocess.check_call(sys.argv[1:])"
    )
    result = run_command(*RUN, parent, *child)
    assert (result.returncode, result.stdout, result.stderr) == (
        0,
        run_command(*child).stdout,
        NO_TORCH,
    )


def test_run_allows_importing_an_unsupported_torch():
    write_script("torch.py", "")
    result = run_command(*RUN, write_script("program.py", "import torch; print('ran')"))
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert re.fullmatch(
        r"voxwin ran no calls: it could not start \(\w+Error: .*\)\n", result.stderr
    )


def test_run_neither_preloads_torch_nor_replaces_its_loader():
    script = """
        import importlib.util, os, sys
        assert importlib.util.find_spec("torch").origin and "torch" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch.nn
        print(torch.get_num_threads(), type(torch.__loader__), type(torch.__spec__.loader))
    """
    result = run_command(*RUN, write_script("program.py", script))
    assert result.stdout == f"1 {type(pytest.__loader__)} {type(pytest.__loader__)}\n"
    assert "ran no calls: the program made no convolution" in result.stderr


@posix_only
def test_run_sums_calls_over_forked_and_killed_workers():
    script = """
        import multiprocessing
        import voxwin_torch, torch

        torch.set_num_threads(1)
        convolve(1)
        with multiprocessing.get_context("fork").Pool(1) as pool:  # Its exit kills the worker.
            pool.map(convolve, [2])
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        list(torch.utils.data.DataLoader([0], collate_fn=lambda _: convolve(4), **options))
        convolve(8)
    """
    result = run_command(*RUN, write_script("program.py", CONVOLVE, script))
    assert (result.returncode, result.stderr) == (0, "voxwin ran 15 calls in 3 processes\n")


def test_run_sums_calls_over_spawned_interpreters():
    script = """
        import multiprocessing, subprocess, sys

        if __name__ == "__main__":
            for method, calls in (("spawn", 1), (None, 2)):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    pool.map(convolve, [calls])
            subprocess.check_call([sys.executable, "-c", "import program; program.convolve(4)"])
    """
    result = run_command(*RUN, write_script("program.py", CONVOLVE, script))
    assert (result.returncode, result.stderr) == (0, "voxwin ran 7 calls in 3 processes\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "code, reason",
    [
        ("torch.cuda.is_initialized = lambda: True", "the program ran on a GPU"),
        ("torch.max_pool2d(torch.ones(1, 1, 2, 2), 2)", "it left 1 call to PyTorch"),
    ],
)
def test_run_reports_the_reason_for_no_calls(code, reason):
    result = run_command(*RUN, "python", "-c", f"import torch; {code}")
    assert result.stderr.startswith(f"voxwin ran no calls: {reason}")


@pytest.mark.slow
def test_run_fuse_compiles_a_network_with_the_backend():
    script = """
        import torch
        from torch import nn

        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv3d(16, 16, 3), nn.InstanceNorm3d(16), nn.ReLU())
        x = torch.randn(1, 16, 24, 24, 24)
        with torch.no_grad():
            network(x)
            with torch.autograd.profiler.profile() as profile:
                y = network(x)
        torch.testing.assert_close(y, network(x), rtol=0, atol=1e-4)
        print("relu" in {event.name.removeprefix("aten::") for event in profile.function_events})
    """
    eager, fused = (
        run_command(*RUN, *flags, write_script("program.py", script)) for flags in ([], ["--fuse"])
    )
    assert (eager.stdout, fused.stdout) == ("True\n", "False\n")
    assert eager.stderr.endswith("voxwin ran 6 calls\n")
    assert fused.stderr.endswith("voxwin ran 6 calls\n")
