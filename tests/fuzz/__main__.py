"""Runs the differential fuzzer on a range of seeds: `python -m tests.fuzz --seeds 0:500`. See `compare.py`."""

import argparse
import faulthandler
import gc
import os
import signal
import sys
import traceback

import torch
from tqdm import tqdm

from tests.fuzz import guards
from tests.fuzz.compare import FuzzCase
from tests.fuzz.generator import PREAMBLE, generate_spec
from tests.fuzz.misuse import check_misuse
from tests.support.backends import BACKENDS


def run_seed(seed, options, steps=None):
    """Checks the spec of `seed`, truncated to `steps` productions, and returns the exception that it raises or None."""
    signal.setitimer(signal.ITIMER_PROF, options.limit)
    try:
        if options.misuse:
            check_misuse(
                FuzzCase(seed, generate_spec(seed, steps), derivative_order=1 + (options.thorough or seed % 5 == 0))
            )
        else:
            settings = {"has_large_batch": False} if options.tiny else {}
            FuzzCase(seed, generate_spec(seed, steps), **settings).check_backends(options.backends, options.thorough)
    except Exception as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None


def report_failure(seed, options, error):
    """Prints the shortest prefix of the spec of `seed` that still fails, with its traceback."""
    prefix_attempts = ((steps, run_seed(seed, options, steps)) for steps in range(1, 9))
    steps, error = next((attempt for attempt in prefix_attempts if attempt[1]), (None, error))
    text = generate_spec(seed, steps).removeprefix(PREAMBLE)
    tqdm.write(f"seed {seed}:{text}{''.join(traceback.format_exception(error, limit=-options.frames))}")


def prepare_process():
    """Enables stack dumps on a crash or a timeout, installs guard pages, and disables the kernel cache by default.

    Each fuzzed kernel is used once, so it should not fill the user's cache.
    """
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    os.environ.setdefault("MPCOMPILE_CACHE", os.devnull)
    guards.install_guard_pages()
    torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(200_000)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seeds", default="0:100", metavar="A:B", help="from A up to, but not including, B")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--thorough", action="store_true", help="both float types and second derivatives for all")
    parser.add_argument("--misuse", action="store_true", help="pass corrupted tensors instead; see misuse.py")
    parser.add_argument("--tiny", action="store_true", help="no larger graphs, as suits Triton's interpreter")
    parser.add_argument("--limit", type=float, default=300, help="the CPU seconds after which a spec counts as hung")
    parser.add_argument("--verbose", action="store_true", help="name each seed as it starts, to locate a crash")
    parser.add_argument("--frames", type=int, default=2, help="how much of each traceback to show")
    options = parser.parse_args()
    prepare_process()
    seeds, failed = range(*map(int, options.seeds.split(":"))), []
    for seed in tqdm(seeds, disable=options.verbose or None):
        if options.verbose:
            print(f"starting {seed}", flush=True)
        if error := run_seed(seed, options):
            failed.append(seed)
            report_failure(seed, options, error)
    print(f"{len(seeds) - len(failed)} of {len(seeds)} specs passed; failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
