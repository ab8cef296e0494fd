"""Verifies the invariants of whole programs. Each instruction's type rule is checked when it is created."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from mpcompile.ir.domain import find_input_domains
from mpcompile.ir.program import Program
from mpcompile.ir.stages import Stage
from mpcompile.ir.traversal import topological_sort
from mpcompile.ir.value import OPS, IRError, Value

VerifierCheck = Callable[[Program, list[Value]], Iterator[str]]


def _find_duplicates(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _check_unique_names(program: Program, values: list[Value]) -> Iterator[str]:
    """Yields a message for each name that two inputs, outputs, parameters or edge sets share."""
    groups = {
        "inputs": [port.name for port in program.inputs],
        "outputs": [port.name for port in program.outputs],
        "parameters": [p.key for p in program.parameters],
        "edge sets": [x.attrs["name"] for x in find_input_domains(values, "edges")],
    }
    yield from (
        f"two {group} are named `{name}`" for group, names in groups.items() for name in _find_duplicates(names)
    )


def _check_types(program: Program, values: list[Value]) -> Iterator[str]:
    """Yields a message for each of `values` whose type differs from the result of its op's type rule."""
    for x in values:
        if OPS[x.op].infer_type(*x.args, **x.attrs) != x.type:
            yield f"`{x.op}` has another type than its rule gives"


def _check_leaves_declared(program: Program, values: list[Value]) -> Iterator[str]:
    """Yields a message for each leaf among `values` that `program` does not declare, or that is outside its body."""
    declared = {port.value for port in program.inputs} | {p.value for p in program.parameters}
    for x in values:
        if x.op in ("slot", "lane"):
            yield f"`{x.op}` stands outside a body"
        elif (
            x.op in ("input", "param", "edges") and x not in declared and (x.op, x.attrs["name"]) != ("edges", "edges")
        ):
            yield f"`{x.attrs['name']}` is used but not declared"


def _check_inputs(program: Program, values: list[Value]) -> Iterator[str]:
    """Yields a message for each input of `program` whose value, domain or default is invalid."""
    for port in program.inputs:
        x = port.value
        if x.op not in ("input", "edges") or x.attrs["name"] != port.name:
            yield f"the input `{port.name}` is not a leaf of that name"
        elif x.domain and not x.domain.info.is_input:
            yield f"the input `{port.name}` lives on a domain that the caller does not give"
        elif port.default and (port.default.type != x.type or x in topological_sort([port.default])):
            yield f"the default of `{port.name}` has another type, or reads the input itself"


def _check_parameters(program: Program, values: list[Value]) -> Iterator[str]:
    """Yields a message for each parameter of `program` whose value, initialiser or update is invalid."""
    for p in program.parameters:
        counts = {"constant": (1, p.value.row_numel), "normal": (1,), "uniform": (2,)}[p.init.kind]
        if p.value.op != "param" or p.value.attrs["name"] != p.key or p.value.domain:
            yield f"the parameter `{p.key}` is not a leaf of that name"
        elif len(p.init.numbers) not in counts:
            yield f"the initial value of `{p.key}` has {len(p.init.numbers)} numbers"
        elif p.trainable and (p.update or p.value.dtype != "float"):
            yield f"`{p.key}` is trained, so it must be float and have no update"
        elif p.update and p.update.type != p.value.type:
            yield f"the update of `{p.key}` has another type"


def _check_outputs(program: Program, values: list[Value]) -> Iterator[str]:
    """Yields a message for each output of `program` that is a domain other than an edge set."""
    for port in program.outputs:
        if port.value.dtype == "domain" and port.value.category != "edges":
            yield f"the output `{port.name}` is neither a value nor an edge set"


CHECKS: tuple[VerifierCheck, ...] = (
    _check_unique_names,
    _check_types,
    _check_leaves_declared,
    _check_inputs,
    _check_parameters,
    _check_outputs,
)


def collect_all_values(program: Program) -> list[Value]:
    """Returns the instructions, defaults and unused inputs and parameters of `program`, topologically sorted."""
    declared = [x for port in program.inputs for x in (port.value, port.default) if x]
    return topological_sort([*declared, *(p.value for p in program.parameters), *program.roots])


def verify_program(program: Program) -> Program:
    """Returns `program` if it is valid. Otherwise raises an IRError that lists the violated invariants."""
    values = collect_all_values(program)
    if violations := [violation for check in CHECKS for violation in check(program, values)]:
        raise IRError("; ".join(violations))
    return program


def _get_external_type(x: Value) -> tuple[object, ...]:
    """Returns the part of the type of `x` that every pass preserves. A pass may replace a derived domain."""
    return x.dtype, x.shape, x.num_row_dims


def verify_pass_result(name: str, stage: Stage, before: Program, after: Program) -> None:
    """Raises an IRError unless the pass `name` preserved the interface of `before` and added only ops of `stage`."""
    old_values, new_values = before.instructions, after.instructions
    new_ops = {x.op for x in new_values} - {x.op for x in old_values}
    violations = [f"the stage `{stage.name}` has no op `{op}`" for op in sorted(new_ops) if not stage.admits_op(op)]
    # A leaf on a derived domain, such as the cotangent of an output there, is rebuilt when that domain is replaced.
    derived_names = {x.attrs["name"] for x in old_values if x.op == "input" and x.domain and not x.domain.info.is_input}
    new_leaves = [x for x in {*new_values} - {*old_values} if x.op in ("input", "param", "slot")]
    violations += [f"{x} is a new leaf" for x in new_leaves if x.op != "input" or x.attrs["name"] not in derived_names]
    for i, (old, new) in enumerate(zip(before.roots, after.roots, strict=True)):
        left_input_domain = old.domain and old.domain.info.is_input and new.domain is not old.domain
        if left_input_domain or _get_external_type(old) != _get_external_type(new):
            violations.append(f"result {i} was {old} and is now {new}")
    if violations:
        raise IRError(f"after the pass `{name}`: {'; '.join(violations)}")
