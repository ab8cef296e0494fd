"""Fuzzes the front end: any text must give a program or diagnostics within a timeout.

    python -m tests.fuzz.front_end grammar --minutes 5     # any text that the grammar allows, from hypothesis
    python -m tests.fuzz.front_end calls --minutes 5       # every built-in on any arguments, from hypothesis
    python -m tests.fuzz.front_end mutate --minutes 5      # mutated library specs, guided by coverage; needs atheris

Minutes are CPU time. The shortest text for each distinct failure is saved under `--out`.
"""

import argparse
import os
import random
import re
import resource
import signal
import sys
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 30
MEMORY_LIMIT_BYTES = 4 * 2**30
_TOKEN = re.compile(r'#.*|"[^"\n]*"|\w+(?:\.\d+)?|\*\*|//|->|\.\.\.|[<>=!]=|\s+|.')
_PARAMETER_WITHOUT_DEFAULT = re.compile(r"(?:(?<=\()|(?<=, ))[^\W\d]\w*(?=[,)])")


def check_text(text, grammatical=False):
    """Runs `text` through the parser, formatter, elaborator and lint, and returns whether any declaration compiles.

    `grammatical` asserts that the parser does not reject `text` for an unexpected token.
    """
    # Imported late, so that atheris can instrument them first.
    from mpcompile.diagnostics import CODES, SpecError, render_diagnostic
    from mpcompile.driver.lint import lint_module
    from mpcompile.elaborate import Source, load_module
    from mpcompile.syntax import parse
    from mpcompile.syntax.formatter import format_text

    compiles = False
    try:
        parse(text)
    except SpecError as error:
        diagnostics = error.diagnostics
        assert diagnostics, "rejected without a diagnostic"
        assert not (grammatical and all(x.message.startswith("unexpected") for x in diagnostics)), (
            "the grammar allows it"
        )
    else:
        # The formatter raises an error if it would change the syntax tree or lose a comment.
        formatted = format_text(text)
        assert format_text(formatted) == formatted, "formatting twice differs from formatting once"
        try:
            module = load_module(Source("spec.mp", text))
        except SpecError as error:
            diagnostics = error.diagnostics
        else:
            diagnostics = lint_module(module, {})
            compiles = any([_check_json_round_trip(module, name) for name in module.declarations])  # noqa: C419
    for diagnostic in diagnostics:
        assert diagnostic.code in CODES
        render_diagnostic(diagnostic).encode()
    return compiles


def _check_json_round_trip(module, name):
    """Returns whether the declaration `name` of `module` elaborates, and asserts that its JSON round-trips."""
    from mpcompile.diagnostics import SpecError
    from mpcompile.elaborate import Instance, instantiate
    from mpcompile.ir.serial import from_json, to_json

    with suppress(SpecError):
        serialized = to_json(instantiate(Instance(module, name)))
        assert to_json(from_json(serialized)) == serialized, "the IR changes in a JSON round trip"
        return True
    return False


class Hang(BaseException):
    """Raised when one text exceeds `TIMEOUT_SECONDS` of CPU time."""

    pass


class Campaign:
    """A fuzzing run of `minutes` of CPU time, which continues after a failure and saves it in `output_directory`."""

    def __init__(self, minutes, output_directory):
        self.seconds, self.output_directory = 60 * minutes, output_directory
        self.text_count = self.compiled_count = 0
        self.failures = {}

    @property
    def is_expired(self):
        return time.process_time() >= self.seconds

    def run_text(self, text, grammatical=False):
        self.text_count += 1
        signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
        try:
            self.compiled_count += check_text(text, grammatical)
        except (Exception, Hang) as error:
            self._save_failure(text, error)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def _save_failure(self, text, error):
        """Saves `text` and the traceback of `error`, if `text` is the shortest input that fails at that source line."""
        project_frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename.startswith(str(ROOT))]
        name = f"{type(error).__name__}-{Path(project_frames[-1].filename).stem}-{project_frames[-1].lineno}"
        if name not in self.failures or len(text) < len(self.failures[name]):
            self.failures[name] = text
            (self.output_directory / f"{name}.mp").write_bytes(text.encode())
            (self.output_directory / f"{name}.txt").write_text("".join(traceback.format_exception(error)), "utf-8")

    def report_and_exit(self):
        minutes = time.process_time() / 60
        print(f"{self.text_count} texts in {minutes:.1f} CPU minutes, of which {self.compiled_count} compile")
        print(f"{len(self.failures)} failures", *sorted(self.failures), sep="\n", flush=True)
        # libFuzzer owns the process and swallows SystemExit.
        os._exit(bool(self.failures))


def _raise_hang(*_):
    raise Hang


def _run_hypothesis(campaign, mode, first_seed):
    """Runs `campaign` on texts from the hypothesis strategy `mode` until it expires."""
    from hypothesis import HealthCheck, Phase, given, seed, settings

    from tests.fuzz import spec_texts

    @settings(
        max_examples=200, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    @given(spec_texts.STRATEGIES[mode])
    def run_batch(text):
        if campaign.is_expired:
            campaign.report_and_exit()
        campaign.run_text(text, mode == "grammar")

    for number in range(first_seed, sys.maxsize):
        seed(number)(run_batch)()


def load_corpus():
    """Returns the repository's short specs, valid and invalid, without comments."""
    paths = [*ROOT.glob("specs/models/*.mp"), *ROOT.glob("specs/violations/*.mp"), *ROOT.glob("tests/*_cases/*.mp")]
    texts = [path.read_text("utf-8") for path in sorted(paths)]
    texts += re.findall(
        r"===== .*?\n(.*?)-----", (ROOT / "tests/elaborate/bad_specs.txt").read_text("utf-8"), re.DOTALL
    )
    texts = [re.sub(r"(?m)^#.*\n", "", text) for text in texts]
    # With default hyperparameters, lint need not search for sample values.
    sized = [
        re.sub(r"(?m)^(layer|model) .*", lambda x: _PARAMETER_WITHOUT_DEFAULT.sub(r"\g<0> = 4", x[0]), text)
        for text in texts
    ]
    return [text for text in sized if len(text) < 1500]


def mutate_text(text, rng, texts):
    """Returns `text` with one token replaced by another of its class, or with one line copied from it or `texts`.

    Most results still parse.
    """
    from tests.fuzz.spec_texts import NUMBERS, OPERATORS, WORDS

    if rng.random() < 0.25:
        lines = text.split("\n")
        index = rng.randrange(len(lines))
        lines[index : index + rng.randrange(2)] = [rng.choice(rng.choice([text, *rng.sample(texts, 1)]).split("\n"))]
        return "\n".join(lines)
    tokens = _TOKEN.findall(text) or [""]
    index = rng.choice([i for i, token in enumerate(tokens) if token.strip()] or [0])
    identifiers = [token for token in tokens if token.isidentifier()] or WORDS
    if tokens[index] in OPERATORS:
        tokens[index] = rng.choice(OPERATORS)
    elif tokens[index].isidentifier() or tokens[index][:1].isdigit():
        wrapped = [
            f"{rng.choice(WORDS)}({tokens[index]})",
            f"{tokens[index]}[{rng.choice([*NUMBERS, *identifiers, 'None', ':'])}]",
        ]
        tokens[index] = rng.choice(rng.choice([identifiers, identifiers, WORDS, NUMBERS, wrapped]))
    else:
        tokens[index] = rng.choice(tokens)
    return "".join(tokens)


def _run_atheris(campaign, first_seed):
    """Runs `campaign` on coverage-guided mutations of the corpus until it expires."""
    import atheris

    with atheris.instrument_imports(include=["mpcompile.syntax", "mpcompile.elaborate"]):
        import mpcompile.driver.lint
        import mpcompile.syntax.formatter  # noqa: F401

    texts, corpus_directory = load_corpus(), campaign.output_directory / "corpus"
    corpus_directory.mkdir(exist_ok=True)
    for i, text in enumerate(texts):
        (corpus_directory / str(i)).write_text(text, "utf-8")

    def mutate_bytes(data, size, seed):
        rng = random.Random(seed)
        if rng.random() < 0.15:
            return atheris.Mutate(data, size)
        return mutate_text(data.decode(errors="replace"), rng, texts).encode()[:size]

    def run_input(data):
        if campaign.is_expired:
            campaign.report_and_exit()
        campaign.run_text(data.decode(errors="replace"))

    flags = [
        f"-seed={first_seed + 1}",
        f"-artifact_prefix={campaign.output_directory}/",
        "-max_len=2000",
        "-mutate_depth=2",
        "-timeout=86400",
        "-rss_limit_mb=0",
        "-verbosity=0",
    ]
    atheris.Setup([sys.argv[0], str(corpus_directory), *flags], run_input, custom_mutator=mutate_bytes)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["grammar", "calls", "mutate"])
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    signal.signal(signal.SIGPROF, _raise_hang)
    warnings.simplefilter("error", RuntimeWarning)
    campaign = Campaign(options.minutes, options.out)
    if options.mode == "mutate":
        _run_atheris(campaign, options.seed)
    else:
        _run_hypothesis(campaign, options.mode, options.seed)


if __name__ == "__main__":
    main()
