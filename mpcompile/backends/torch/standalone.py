"""Generates a program as a standalone Python file whose only dependency is PyTorch."""

import ast
import inspect
import keyword
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from mpcompile import transforms
from mpcompile.backends.common.op_emitters import NAMESPACE, format_literal
from mpcompile.backends.common.runtime import RUNTIME_DEFINITIONS
from mpcompile.backends.torch.arguments import ForwardArguments
from mpcompile.backends.torch.small_graph_variant import (
    count_operator_calls,
    list_input_edge_sets,
    make_small_graph_variant,
)
from mpcompile.backends.torch.writer import RESERVED_NAMES, FunctionBody, indent_lines, lower_for_torch, make_identifier
from mpcompile.ir import Parameter, Port, Program, make
from mpcompile.ir.build import NUMPY_TYPES
from mpcompile.ir.traversal import topological_sort

_ALIASES = {"F": "torch.nn.functional", "Tensor": "torch.Tensor"}
_CLASS_PLACEHOLDER = "__model__"


def _emit_initial_value(parameter: Parameter) -> str:
    x, init = parameter.value, parameter.init
    if init.kind != "constant":
        bounds = (0, *init.numbers) if init.kind == "normal" else init.numbers
        return f"torch.empty({list(x.shape)}).{init.kind}_({', '.join(map(format_literal, bounds))})"
    numbers = np.array(init.numbers, NUMPY_TYPES[x.dtype])
    if numbers.size == 1:
        return f"torch.full({list(x.shape)}, {format_literal(numbers.item())})"
    return f"torch.tensor({format_literal(numbers.tolist())}).reshape({list(x.shape)})"


def _emit_constructor(program: Program) -> list[str]:
    declared = (
        f"declare_parameter(self, {p.key!r}, {_emit_initial_value(p)}{'' if p.trainable else ', trainable=False'})"
        for p in program.parameters
    )
    owners = {p.key[:end] for p in program.parameters for end, c in enumerate(p.key) if c == "."}
    aliases = (f"declare_alias(self, {key!r}, {source!r})" for key, source in program.aliases if source in owners)
    return ["def __init__(self):", *indent_lines(["super().__init__()", *declared, *aliases])]


def _emit_statements(program: Program, arguments: ForwardArguments) -> tuple[list[str], list[str]]:
    """Returns the statements of the optimised `program`, and the expression of each of its roots."""
    roots, hints = lower_for_torch(program)
    body = FunctionBody(roots, arguments.emit_leaf)
    lines, results = body.emit_statements(hints, arguments.used_names)
    return ["seed = int(torch.randint(2**31, ()))"] * (make("seed") in body.order) + lines, results


def _emit_input_checks(program: Program, arguments: ForwardArguments) -> Iterator[str]:
    """Yields the statements that compute the default of each omitted input, and validate every input."""
    for port in (port for port in program.inputs if port.value.dtype != "domain"):
        variable = arguments.emit_leaf(port.value)
        if port.default:
            default = Program(program.name, (), (), (Port(port.name, port.default),)).specialize_mode(False)
            lines, [result] = _emit_statements(transforms.optimize_program(default, nan_safe=True), arguments)
            yield f"if {variable} is None:"
            yield from indent_lines([*lines, f"{variable} = {result}"])
        yield f"{variable} = {arguments.emit_input_validation(port.value)}"


def _emit_with_return(program: Program, arguments: ForwardArguments) -> list[str]:
    """Returns the statements of the optimised `program`, followed by its buffer updates and its `return`."""
    lines, results = _emit_statements(program, arguments)
    updated = [p.key for p in program.parameters if p.update]
    if updated:
        updates = (f"{key!r}: {x}," for key, x in zip(updated, results[len(program.outputs) :], strict=True))
        lines += ["update_buffers(self, {", *indent_lines(updates), "})"]
    outputs = [
        ast.unparse(ast.parse(f"cast_to_dtype({x}, out_dtype)" if port.value.dtype == "float" else x))
        for port, x in zip(program.outputs, results, strict=False)
    ]
    return [
        *lines,
        f"return {outputs[0]}" if len(outputs) == 1 else f"return {_CLASS_PLACEHOLDER}Output({', '.join(outputs)})",
    ]


def _emit_size_variants(program: Program, arguments: ForwardArguments) -> list[str]:
    """Returns the statements of `program`, preceded by a branch for small graphs if it has such a variant."""
    optimized = transforms.optimize_program(program, nan_safe=True)
    lines, variant = _emit_with_return(optimized, arguments), make_small_graph_variant(program, optimized)
    if variant is None:
        return lines
    edges = " + ".join(str(arguments.emit_leaf(x)) for x in list_input_edge_sets(optimized))
    test = f"if {edges} < {variant.edge_limit}:  # On a small graph, call overhead dominates."
    return [test, *indent_lines(_emit_with_return(variant.program, arguments)), "", *lines]


def _emit_mode_variants(program: Program, arguments: ForwardArguments) -> list[str]:
    """Returns the input checks and the statements of `program`, with a branch for training if the modes differ."""
    training, evaluation = (_emit_size_variants(program.specialize_mode(mode), arguments) for mode in (True, False))
    modes = evaluation if training == evaluation else ["if self.training:", *indent_lines(training), "", *evaluation]
    return [*_emit_input_checks(program, arguments), "", *modes]


def _guard_by_absent_inputs(
    program: Program, variant: Program, arguments: ForwardArguments, lines: list[str]
) -> list[str]:
    """Returns `lines` under an `if` that holds when the inputs of `program` that `variant` lacks are all None."""
    absent = [arguments.names[x.name] for x in program.inputs if x.name not in {y.name for y in variant.inputs}]
    return [f"if {' and '.join(f'{name} is None' for name in absent)}:", *indent_lines(lines), ""]


def _emit_default_variants(program: Program, arguments: ForwardArguments) -> list[str]:
    """Returns the statements of `program`, with branches that are specialised for omitted optional inputs.

    A call that omits all of them gets a branch if the defaults save operator calls. A call that omits an input whose
    default a `grad` passes through always gets one.
    """
    for port in program.inputs:
        if port.default and any(x.op == "variable" for x in topological_sort([port.default])):
            absent = program.with_defaults([port.name])
            present = replace(
                program, inputs=tuple(replace(x, default=None) if x is port else x for x in program.inputs)
            )
            absent_lines = _guard_by_absent_inputs(
                program, absent, arguments, _emit_default_variants(absent, arguments)
            )
            return [*absent_lines, *_emit_default_variants(present, arguments)]
    lines, specialized = (
        _emit_mode_variants(program, arguments),
        program.with_defaults([x.name for x in program.inputs]),
    )
    if len(specialized.inputs) < len(program.inputs):
        specialized_calls, general_calls = (
            count_operator_calls(transforms.optimize_program(x.specialize_mode(False), nan_safe=True))
            for x in (specialized, program)
        )
        if specialized_calls < general_calls:
            return [
                *_guard_by_absent_inputs(program, specialized, arguments, _emit_mode_variants(specialized, arguments)),
                *lines,
            ]
    return lines


def _emit_body(program: Program, variants: Sequence[Program], arguments: ForwardArguments) -> Iterator[str]:
    """Yields the statements of `forward` after its argument checks: a branch for each of `variants`, then `program`."""
    for variant in sorted(variants, key=lambda variant: len(variant.inputs)):
        yield from _guard_by_absent_inputs(program, variant, arguments, _emit_default_variants(variant, arguments))
    yield from _emit_default_variants(program, arguments)


def _emit_forward(program: Program, variants: Sequence[Program]) -> list[str]:
    """Returns the lines of `forward`. It delegates to `_forward` if an argument's name is reserved in the body."""
    arguments = ForwardArguments(program)
    inner = list(arguments.names.values())
    public = [name if _is_usable_identifier(name) else inner_name for name, inner_name in arguments.names.items()]
    if arguments.signature.bipartite:
        size_position = sum(not x.partner for x in arguments.signature.arguments)
        inner.insert(size_position, "size")
        public.insert(size_position, make_identifier("size", public))
    recursive_call = f"__class__.{'forward' if inner == public else '_forward'}({', '.join(['self', *inner])})"
    body = indent_lines([*arguments.emit_checks(recursive_call), *_emit_body(program, variants, arguments)])
    header = f"def forward({arguments.format_parameter_list(public)}):"
    if inner == public:
        return [header, *body]
    delegation = f"return self._forward({', '.join(public)})"
    return [header, *indent_lines([delegation]), "", f"def _forward({arguments.format_parameter_list(inner)}):", *body]


def _is_usable_identifier(name: str) -> bool:
    """Returns whether `name` can be a parameter or field name in generated code without being changed."""
    return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__") and name != "self"


def _emit_output_class(program: Program) -> list[str]:
    """Returns the lines of the named tuple of outputs, defined explicitly so that the file needs no other import."""
    fields = tuple(
        port.name if _is_usable_identifier(port.name) else make_identifier(port.name, ()) for port in program.outputs
    )
    members = [
        f"_fields = {fields!r}",
        "",
        "def __new__(cls, *values):",
        "    return super().__new__(cls, values)",
        "",
        "def __getnewargs__(self):",
        "    return self[:]",
        "",
        "def _asdict(self):",
        "    return dict(zip(self._fields, self))",
        "",
        *(f"{name} = property(lambda self: self[{i}])" for i, name in sorted(enumerate(fields), key=_shadows_property)),
    ]
    return [f"class {_CLASS_PLACEHOLDER}Output(tuple):", *indent_lines(members)]


def _shadows_property(field: tuple[int, str]) -> bool:
    """Returns whether `field` is named `property`, and so must be defined after the fields that call the built-in."""
    return field[1] == "property"


@lru_cache(maxsize=256)
def _find_globals(source: str) -> set[str]:
    """Returns the names of `NAMESPACE` that the Python code `source` mentions."""
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)} & NAMESPACE.keys()


@cache
def _get_runtime_source(name: str) -> str:
    """Returns the source of the runtime function or class `name`, without its `Any` annotations."""
    return re.sub(r"(:| ->) Any\b", "", inspect.getsource(RUNTIME_DEFINITIONS[name]).replace(": Any = ", "=")).rstrip()


def _collect_runtime_sources(source: str) -> list[str]:
    """Returns the source of each runtime function and class that `source` uses, directly or indirectly."""
    sources: dict[str, str] = {}
    pending = [source]
    while pending:
        for name in (_find_globals(pending.pop()) & RUNTIME_DEFINITIONS.keys()) - sources.keys():
            sources[name] = _get_runtime_source(name)
            pending.append(sources[name])
    return [sources[name] for name in RUNTIME_DEFINITIONS if name in sources]


def generate_standalone_source(program: Program, variants: Sequence[Program] = ()) -> str:
    """Returns the source of a Python module that defines `program` as a class named after the model.

    The class supports both modes and optional inputs. `variants` are the programs for calls that omit inputs whose
    default is `none`.
    """
    base = (
        "ParameterContainer"
        if any(p.key.split(".")[0] == "training" for p in program.parameters)
        else "torch.nn.Module"
    )
    classes = [
        [
            f"class {_CLASS_PLACEHOLDER}({base}):",
            *indent_lines([*_emit_constructor(program), "", *_emit_forward(program, variants)]),
        ]
    ]
    parts = ["\n".join(lines) for lines in classes + [_emit_output_class(program)] * (len(program.outputs) != 1)]
    parts += _collect_runtime_sources(parts[0])
    parts.sort(key=lambda part: not part.startswith(f"class {base}("))
    used = {name for part in parts for name in _find_globals(part)}
    aliases = "".join(f"\n{alias} = {qualified_name}" for alias, qualified_name in _ALIASES.items() if alias in used)
    header = (
        f'"""The model `{_CLASS_PLACEHOLDER}` in plain PyTorch, generated by mpcompile."""\n\nimport torch\n{aliases}'
    )
    source = "\n\n\n".join([header.rstrip(), *parts]) + "\n"

    name = make_identifier(program.name, RESERVED_NAMES - {*_ALIASES, *RUNTIME_DEFINITIONS})
    if name in used:
        source = re.sub(rf"(?<![\w.'\"`]){name}\b", f"_{name}", source)
    return source.replace(_CLASS_PLACEHOLDER, name)
