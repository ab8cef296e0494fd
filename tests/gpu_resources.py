"""Compiles the training kernels of the whole-model benchmark for `sm_90`, and prints their largest resource counts.

It needs no GPU. Each kernel has its static configuration. The exit status is 1 if a kernel exceeds the limit on
spills or on shared memory.
"""

import argparse
import sys

from benchmarks.models.cases import CASES
from tests.generated_code import NODE_COUNTS, CodegenInput, generate_triton
from tests.support.triton_assertions import MAX_SHARED_BYTES, MAX_SPILLED_BYTES
from tests.support.triton_harness import compile_for_sm90


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES))
    parser.add_argument("--precisions", nargs="+", choices=["tf32x3", "tf32", "bf16"], default=["tf32x3", "bf16"])
    parser.add_argument("--sizes", nargs="+", choices=NODE_COUNTS, default=list(NODE_COUNTS))
    options, has_failed = parser.parse_args(), False
    for name in options.cases:
        codegen_input, functions = CodegenInput(CASES[name].build_module("mpcompile")._blueprint.program), set()
        for precision in options.precisions:
            for size in options.sizes:
                generate_triton(codegen_input, size, precision, functions.add)
        registers, spilled, shared = map(max, zip(*(compile_for_sm90(x)[:3] for x in functions), strict=True))
        print(f"{name}: {len(functions)} kernels, {registers} registers, {spilled} B spilled, {shared} B shared")
        has_failed |= spilled > MAX_SPILLED_BYTES or shared > MAX_SHARED_BYTES
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
