"""Defines and parses the options that several commands share, and selects the model that they name."""

import argparse
import ast
import os
import re
from collections.abc import Collection, Iterable
from typing import Any

from mpcompile.diagnostics import format_name_suggestion
from mpcompile.elaborate import Declaration, Instance, Module, read_module
from mpcompile.elaborate.modules import load_prelude
from mpcompile.syntax import ast as spec_ast
from mpcompile.syntax.keywords import normalize_name
from mpcompile.tools.errors import DataError, UsageError

_NAMED_CONSTANTS = {"true": True, "false": False, "none": None, "inf": float("inf")}
_BOOLEAN_LIKE_STRINGS = ("yes", "no", "y", "n", "on", "off", "t", "f", "true", "false", "0", "1")


def _parse_assignment(text: str) -> tuple[str, str]:
    """Returns the name and the value text of `NAME=VALUE`."""
    name, equals, value = text.partition("=")
    if not (equals and name.strip() and value.strip()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return normalize_name(name.strip()), value.strip()


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, sizes = _parse_assignment(text)
    if not re.fullmatch(r"\[?(\d+(, ?\d+)*)?\]?", sizes):
        raise argparse.ArgumentTypeError(f"expected sizes, as in {name}=16 or {name}=4,8, not {text!r}")
    return name, tuple(map(int, re.findall(r"\d+", sizes)))


def _parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"expected a whole number below 2**63, not {text!r}")
    return int(text)


def add_set_option(parser: argparse.ArgumentParser) -> None:
    help = "a hyperparameter, such as hidden=64, bias=false, aggr=max or nn='MLP([8, 8])'; may be repeated"
    parser.add_argument("--set", action="append", type=_parse_assignment, default=[], metavar="NAME=VALUE", help=help)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help="a .mp file, or a library module such as std.aggr")
    parser.add_argument("--model", metavar="NAME", help="the layer or model to use (default: the file's model)")
    add_set_option(parser)
    parser.add_argument("--allow", action="append", default=[], metavar="CODE", help="waive a diagnostic everywhere")


def add_weight_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--weights", metavar="FILE", help="a safetensors file, or a state_dict from torch.save")
    group.add_argument("--seed", type=_parse_seed, metavar="N", help="use random initial weights from this seed")


def add_shape_option(parser: argparse.ArgumentParser) -> None:
    help = "the feature shape of an input that the hyperparameters leave open"
    parser.add_argument("--shape", action="append", type=_parse_shape, default=[], metavar="INPUT=SIZES", help=help)


def _evaluate_setting(node: ast.expr, module: Module) -> Any:
    """Returns the value of the `--set` expression `node`. A call instantiates a layer of `module` or the prelude."""
    match node:
        case ast.Name(word):
            return _NAMED_CONSTANTS.get(word.lower(), word)
        case ast.List(items) | ast.Tuple(items):
            return [_evaluate_setting(item, module) for item in items]
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_setting(operand, module)
        case ast.Call(ast.Name(name), args, keywords):
            defining_module = module if name in module.exports else load_prelude()
            kwargs = {str(x.arg): _evaluate_setting(x.value, module) for x in keywords}
            return Instance(defining_module, name, [_evaluate_setting(x, module) for x in args], kwargs)
    return ast.literal_eval(node)


def parse_settings(module: Module, assignments: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Returns the hyperparameter values of the `--set` `assignments`. Their text is parsed, never executed."""
    settings = {}
    for name, text in assignments:
        try:
            settings[name] = _evaluate_setting(ast.parse(text, mode="eval").body, module)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            accepted_forms = "a number, true, false, none, a name, a list or a layer such as MLP([8, 8])"
            raise UsageError(f"--set {name}: `{text}` is not {accepted_forms}") from None
    return settings


def check_setting_names(names: Iterable[str], valid_names: Collection[str], owner: str) -> None:
    """Raises `UsageError` if one of `names` is not in `valid_names`, the hyperparameters of `owner`."""
    for name in names:
        if name not in valid_names:
            hint = format_name_suggestion(name, valid_names) or f"there are: {', '.join(valid_names) or 'none'}"
            raise UsageError(f"--set {name}: {owner} has no such hyperparameter; {hint}")


def check_output_is_not_input(options: argparse.Namespace) -> None:
    """Raises `UsageError` if `options.output` is a spec, weights or graph file that the command reads."""
    if options.output and os.path.isfile(options.output):
        for input_path in filter(None, (*read_module(options.spec).files, options.weights, options.graph)):
            if os.path.exists(input_path) and os.path.samefile(input_path, options.output):
                raise UsageError(f"-o would overwrite {input_path}")


def _select_declaration(module: Module, name: str | None) -> Declaration:
    """Returns the declaration `name` of `module`, or by default its only model, layer or aggregator, in that order."""
    exports, file = module.exports, module.source.file
    if name is not None:
        if name not in exports:
            raise UsageError(
                f"{file} has no `{name}`; {format_name_suggestion(name, exports) or 'it has ' + ', '.join(exports)}"
            )
        return exports[name]
    for keyword in ("model", "layer", "aggregator"):
        candidates = [x for x in module.declarations.values() if x.keyword == keyword]
        if len(candidates) > 1:
            raise UsageError(f"choose one of {', '.join(x.name for x in candidates)} with --model")
        if candidates:
            return candidates[0]
    raise DataError(f"{file} declares no model or layer")


def make_partial_instance(options: argparse.Namespace) -> Instance:
    """Returns an instance of the selected declaration with the `--set` values. Required ones may be missing."""
    module = read_module(options.spec)
    declaration, settings = _select_declaration(module, options.model), parse_settings(module, options.set)
    check_setting_names(settings, [x.name for x in declaration.hyperparameters], declaration.name)
    for x in declaration.syntax.parameters:
        is_boolean = isinstance(x.default, spec_ast.Constant) and isinstance(x.default.value, bool)
        # These values parse as non-empty strings, which are all truthy.
        if is_boolean and isinstance(word := settings.get(x.name.name), str) and word.lower() in _BOOLEAN_LIKE_STRINGS:
            raise UsageError(f"--set {x.name.name}: write true or false, without quotes")
    return Instance(declaration.module, declaration.name, (), settings)


def list_missing_hyperparameters(instance: Instance) -> list[str]:
    return [x.name for x in instance.declaration.hyperparameters if x.required and x.name not in instance.kwargs]


def make_complete_instance(options: argparse.Namespace) -> Instance:
    """Returns `make_partial_instance(options)`, or raises `UsageError` if a required hyperparameter is missing."""
    instance = make_partial_instance(options)
    if missing := list_missing_hyperparameters(instance):
        raise UsageError(f"{instance.name} needs {' '.join(f'--set {name}=VALUE' for name in missing)}")
    return instance
