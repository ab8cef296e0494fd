"""The soundness fuzzer: no accepted spec may violate a symmetry, in the interpreter or as a compiled module.

A rejected spec is interpreted too: its errors must cover each symmetry that it violates. For a longer run than that of
the tests, use `python -m tests.fuzz.soundness FIRST_SEED COUNT`.
"""

import sys
import zlib
from collections import Counter
from contextlib import suppress
from functools import cache

from mpcompile.analysis import driver
from mpcompile.diagnostics import SpecError
from mpcompile.transforms import optimize_program
from tests.fuzz.compiled_symmetry import find_bipartite_violations, find_violations
from tests.fuzz.symmetry_specs import generate_bipartite_spec, generate_spec
from tests.support.linting import elaborate_last_model, find_broken_symmetries

_RENUMBERING_CODES = {"order-dependent", "unproven-fold", "tie-order", "node-identity"}
_EIGENVECTOR_CODES = {"eigenvector-sign", "eigenvector-basis"}
CODES_BY_SYMMETRY = {
    "renumbering": _RENUMBERING_CODES | _EIGENVECTOR_CODES,
    "batch": {"batch-dependent", "node-identity"},
    "reflection": {"reflection", "rotation"},
}
"""The diagnostic codes that report a violation of each symmetry. For other symmetries, the code is the name."""
BIPARTITE_PERIOD, KERNEL_PERIOD = 100, 50
"""One seed in `BIPARTITE_PERIOD` gives a bipartite layer; one in `KERNEL_PERIOD` runs on generated kernels."""


def collect_error_codes(program):
    """Returns the diagnostic codes that the symmetry proofs report for `program`."""
    return {finding.code for proof in driver.PROOFS for finding in proof(program)}


@cache
def find_violated_symmetries(text):
    """Returns the names of the symmetries that the spec `text` violates in the interpreter, in either mode."""
    program, seed = elaborate_last_model(text), zlib.crc32(text.encode())
    ops = {x.op for x in program.instructions}
    violations = set()
    for training in (False, True)[: 1 + ("phase" in ops)]:
        # Only an optimised program tracks the rounding error of computed points, which decides their ties.
        runnable = (
            optimize_program(program.specialize_mode(training), fuse_attention=False)
            if ops & {"knn", "rank"}
            else program
        )
        # The interpreter has no tolerance at a non-differentiable point, so under `grad` rounding would decide a tie.
        violations |= find_broken_symmetries(runnable, (seed,), training, jitter="grad" in ops)
    return violations


def elaborate_texts(texts):
    """Yields each of `texts` with its program, skipping the few that the front end rejects.

    One example of those is a gradient with respect to a reshaped value.
    """
    for text in texts:
        with suppress(SpecError):
            yield text, elaborate_last_model(text)


def find_unreported_violations(text, codes):
    """Returns the symmetries that the spec `text` violates but that none of the diagnostic `codes` reports."""
    return {
        symmetry
        for symmetry in find_violated_symmetries(text)
        if not codes & CODES_BY_SYMMETRY.get(symmetry, {symmetry})
    }


def check_soundness(specs):
    """Asserts that no `(text, program)` in `specs` has an unreported violation, and returns a `Counter`.

    It counts the accepted specs, the rejected specs and each diagnostic code.
    """
    counts = Counter()
    for text, program in specs:
        codes = collect_error_codes(program)
        counts.update(["rejected", *codes] if codes else ["accepted"])
        missed = find_unreported_violations(text, codes)
        assert not missed, f"this changes under {missed}, but gets only {codes}:\n{text}"
    return counts


def check_seeds(seeds):
    """Yields, for each seed whose spec elaborates: the seed, the text, its error codes and unreported violations."""
    for seed in seeds:
        is_bipartite = seed % BIPARTITE_PERIOD == 0
        for text, program in elaborate_texts([generate_bipartite_spec(seed) if is_bipartite else generate_spec(seed)]):
            codes, backend = collect_error_codes(program), "kernels" if seed % KERNEL_PERIOD == 1 else "torch"
            try:
                violations = find_unreported_violations(text, codes)
                if is_bipartite:
                    violations |= find_bipartite_violations(text, program, seed)
                elif not codes:
                    violations |= find_violations(text, program, seed, backend)
            except Exception as error:
                violations = {f"an exception, {error!r}"}
            yield seed, text, codes, violations


def main(first_seed, seed_count):
    counts = Counter(failed=0)
    for seed, text, codes, violations in check_seeds(range(first_seed, first_seed + seed_count)):
        counts.update(["rejected" if codes else "accepted", *["failed"] * bool(violations)])
        if violations:
            print(
                f"seed {seed} changes under {sorted(violations)}, with the errors {sorted(codes)}:\n{text}\n",
                flush=True,
            )
    print(dict(counts))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
