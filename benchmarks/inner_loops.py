"""Reads the inner loops of an aarch64 build, and models their speed with llvm-mca.

    python -m benchmarks.inner_loops LIBRARY

Nothing is run, so this says what a core could do with its data in the first-level cache. It fails
if a loop that should keep its vectors in registers spills them.
"""

import argparse
import os
import re
import statistics
import subprocess
from typing import NamedTuple

# The float32 specialization of each microkernel, by the suffix of its name.
KERNELS = {
    "multiply_by_four": "GEMM, 4 vectors wide",
    "multiply_by_three": "GEMM, 3 vectors wide",
    "multiply_by_two": "GEMM, 2 vectors wide",
    "multiply_by_one": "GEMM, 1 vector wide",
    "run_typed_stencil": "stencil",
    "run_typed_transform": "Winograd transform",
}
# Vector pipes. Apple's cores have four too, but LLVM has only the model of a much older one.
CORES = {"neoverse-n1": 2, "neoverse-v2": 4}
ITERATIONS = 100
MIN_MULTIPLY_ADDS = 4  # in a loop over a block of registers
# An 8-point transform has more coefficients than registers. Any other spill is a fault.
MAX_SPILLS = 1

ARITHMETIC = re.compile(r"f(mla|mls|mul|add|sub)\s+v")
MULTIPLY_ADD = re.compile(r"fml[as]\s+v")
SPILL = re.compile(r"stu?[rp]\s+q.*\[(sp|x29)(, #\S+)?\]")
BRANCH = re.compile(r"(b\.\w+|b|bl|br|cbn?z|tbn?z|ret)\b(?:.*0x([0-9a-f]+))?")


class Loop(NamedTuple):
    instructions: list[str]

    def count_matches(self, pattern: re.Pattern[str]) -> int:
        return sum(bool(pattern.match(line)) for line in self.instructions)

    def estimate_peak_fraction(self, core: str) -> float:
        """The time of the loop's arithmetic alone on ``core``, divided by its total time."""
        report = run_llvm_tool(
            "mca",
            "-mtriple=aarch64",
            f"-mcpu={core}",
            f"-iterations={ITERATIONS}",
            "-all-views=false",
            "-summary-view",
            text="\n".join(self.instructions),
        )
        cycles = int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / ITERATIONS
        return self.count_matches(ARITHMETIC) / CORES[core] / cycles


def run_llvm_tool(tool: str, *arguments: str, text: str | None = None) -> str:
    command = [f"llvm-{tool}{os.environ.get('LLVM_SUFFIX', '')}", *arguments]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def find_inner_loops(listing: str) -> list[Loop]:
    matches = re.findall(r"^\s*([0-9a-f]+):\s+([^<\n/;]+)", listing, re.MULTILINE)
    code = {int(address, 16): line.strip() for address, line in matches}
    starts = {int(b[2], 16) for line in code.values() if (b := BRANCH.match(line)) and b[2]}
    paths = {frozenset(path): path for start in starts if (path := trace_loop(code, start))}
    return [
        Loop([code[pc] for pc in path if not BRANCH.match(code[pc])] + ["b.ne ."])
        for path in paths.values()
    ]


def trace_loop(code: dict[int, str], start: int) -> list[int]:
    """The addresses from ``start`` back to it. A conditional branch is taken only to ``start``.

    The list is empty if the path leads elsewhere, or through another loop.
    """
    path, pc = [], start
    while pc in code and pc not in path:
        path.append(pc)
        branch = BRANCH.match(code[pc])
        target = int(branch[2], 16) if branch and branch[2] else None
        if branch and (target is None or target in path[1:] or branch[1] == "bl"):
            return []
        pc = target if branch and (branch[1] == "b" or target == start) else pc + 4
    return path if pc == start else []


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.inner_loops", description=__doc__)
    parser.add_argument("library")
    listing = run_llvm_tool("objdump", "-d", "--no-show-raw-insn", parser.parse_args().library)
    _, *functions = re.split(r"^[0-9a-f]+ <(.*)>:$", listing, flags=re.MULTILINE)
    print("Kernel", "Loops", "Spills", *[f"{core}: best, median" for core in CORES], sep=" | ")
    spills = 0
    for suffix, kernel in KERNELS.items():
        loops = [
            loop
            for name, code in zip(functions[::2], functions[1::2], strict=True)
            if re.search(rf"fuse_0__.*_{suffix}\b", name)
            for loop in find_inner_loops(code)
            if loop.count_matches(MULTIPLY_ADD) >= MIN_MULTIPLY_ADDS
        ]
        if not loops:
            raise SystemExit(f"{suffix} has no unrolled loop, or was inlined")
        fractions = [[loop.estimate_peak_fraction(core) for loop in loops] for core in CORES]
        columns = [f"{max(each):.0%}, {statistics.median(each):.0%}" for each in fractions]
        spills += (kernel_spills := sum(loop.count_matches(SPILL) for loop in loops))
        print(kernel, len(loops), kernel_spills, *columns, sep=" | ")
    if spills > MAX_SPILLS:
        raise SystemExit(f"The inner loops have {spills} vector spills; MAX_SPILLS={MAX_SPILLS}")


if __name__ == "__main__":
    main()
