"""Say what the compiler knows about a model, or what a diagnostic's code means.

SPEC may be a code such as `tie-order`, or `codes` for all of them. Hyperparameters that have no default and no --set
get sample sizes, which the output names.

examples:
  mpcompile explain gcn.mp --set features=1433 --set classes=7
  mpcompile explain gat.mp --format svg > gat.svg
  mpcompile explain order-dependent
"""

import argparse
import json
import os
import re
import sys
from dataclasses import replace
from itertools import islice
from typing import Any

from mpcompile.diagnostics import CODES, SpecError, format_name_suggestion, render_diagnostic
from mpcompile.driver.elaborate_and_check import elaborate_program
from mpcompile.driver.lint import MAX_SAMPLE_COUNT, generate_sample_settings
from mpcompile.elaborate import Instance, find_open_inputs
from mpcompile.ir import Program
from mpcompile.tools.colour import colourize_diagnostics
from mpcompile.tools.errors import UsageError
from mpcompile.tools.options import (
    add_model_options,
    add_shape_option,
    list_missing_hyperparameters,
    make_partial_instance,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_shape_option(parser)
    help = "a report as text (the default) or JSON, or a diagram"
    parser.add_argument("--format", choices=("text", "json", "mermaid", "svg"), default="text", help=help)


def _explain_code(options: argparse.Namespace) -> str:
    """Returns the reference page of the diagnostic code in `options.spec`, or all pages if it is `codes`."""
    from mpcompile.diagnostics.pages import load_pages, render_reference

    if options.spec not in (*CODES, "codes"):
        hint = format_name_suggestion(options.spec, CODES) or "`mpcompile explain codes` shows all codes"
        raise UsageError(f"`{options.spec}` is neither a file nor a code; {hint}")
    if options.format != "text":
        raise UsageError(f"--format {options.format} is for a spec, not for a code")
    return render_reference() if options.spec == "codes" else str(load_pages()[options.spec])


def _format_setting(value: Any) -> str:
    """Returns a hyperparameter's `value` in the notation of `--set`."""
    if isinstance(value, Instance):
        return f"{value.name}({', '.join(map(_format_setting, value.args))})"
    return f"[{', '.join(map(_format_setting, value))}]" if isinstance(value, list) else str(value)


def _elaborate_with_samples(options: argparse.Namespace) -> tuple[Program, dict[str, str]]:
    """Returns the selected model's program, and the sample hyperparameters and input shapes used to elaborate it.

    Required hyperparameters that `--set` omits take the first sample values that elaborate without an error.
    """
    partial_model, shapes = make_partial_instance(options), dict(options.shape)
    missing = list_missing_hyperparameters(partial_model)
    errors = []
    for samples in islice(generate_sample_settings(missing), MAX_SAMPLE_COUNT if missing else 1):
        instance = replace(partial_model, kwargs={**partial_model.kwargs, **samples})
        try:
            program = elaborate_program(instance, options.allow, shapes)
        except SpecError as error:
            errors.append(error)
            if any(x.code == "limit" for x in error.diagnostics):
                break
            continue
        unresolved_inputs = find_open_inputs(instance)
        for name in shapes.keys() - unresolved_inputs:
            raise UsageError(
                f"--shape {name}: the inputs with an open shape are: {', '.join(unresolved_inputs) or 'none'}"
            )
        sampled_shapes = {
            x.name: list(x.value.shape) for x in program.inputs if x.name in unresolved_inputs and x.name not in shapes
        }
        sampled_values = samples | {f"shape({name})": shape for name, shape in sampled_shapes.items()}
        return program, {name: _format_setting(x) for name, x in sampled_values.items()}
    if not missing:
        raise errors[0]
    note = ("note", f"no sample values fit; give {' '.join(f'--set {name}=VALUE' for name in missing)}")
    raise SpecError(replace(x, notes=(*x.notes, note)) for x in errors[0].diagnostics)


def _explain_spec(options: argparse.Namespace) -> str:
    """Returns the selected model's report or diagram in `options.format`, and prints warnings to standard error."""
    from mpcompile.analysis import analyze_program
    from mpcompile.explain import diagram, mermaid, report, svg
    from mpcompile.tools.explain_format import format_report

    program, samples = _elaborate_with_samples(options)
    analysis = analyze_program(program)
    if any(x.severity == "error" for x in analysis.diagnostics):
        raise SpecError(analysis.diagnostics)
    for warning in analysis.diagnostics:
        print(colourize_diagnostics(render_diagnostic(warning), sys.stderr), end="\n\n", file=sys.stderr)
    samples_note = f" (with the samples {', '.join(f'{name} = {x}' for name, x in samples.items())})" * bool(samples)
    if options.format == "json":
        return json.dumps(report.build_report(program, analysis) | {"samples": samples}, indent=2)
    if options.format == "text":
        return format_report(report.build_report(program, analysis) | {"model": program.name + samples_note})
    if samples:
        print(f"note: this is {program.name}{samples_note}; choose others with --set", file=sys.stderr)
    return (svg.render_svg if options.format == "svg" else mermaid.render_mermaid)(diagram.build_diagram(program))


def run_command(options: argparse.Namespace) -> int:
    is_code = options.spec in CODES or (re.fullmatch(r"[\w-]+", options.spec) and not os.path.isfile(options.spec))
    print(_explain_code(options) if is_code else _explain_spec(options))
    return 0
