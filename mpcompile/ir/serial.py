"""Serialises programs to JSON, as a flat list of instructions that refer to earlier ones by index.

JSON has no infinity or NaN, so those are the strings `"Infinity"`, `"-Infinity"` and `"NaN"`. Source locations and
bindings are omitted.
"""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, StrictBool, StrictInt, StrictStr, ValidationError

from mpcompile.ir import build as b
from mpcompile.ir.program import GeometricType, Init, Parameter, Port, Program
from mpcompile.ir.stages import CORE
from mpcompile.ir.traversal import topological_sort_with_bodies
from mpcompile.ir.value import IRError, Value, make, require
from mpcompile.ir.variables import mark_variables
from mpcompile.ir.verify import collect_all_values, verify_program

FORMAT_VERSION = 1


_NAME = r"[A-Za-z0-9_\x80-\U0010ffff]+"
_Name = Annotated[StrictStr, Field(pattern=f"^{_NAME}$")]
_Key = Annotated[StrictStr, Field(pattern=f"^{_NAME}(\\.{_NAME})*$")]
"""Names are copied into generated code, so they are restricted to characters without syntactic meaning there."""
_Int64 = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]
_Size = Annotated[StrictInt, Field(ge=0, lt=2**63)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings")


class _Real(_Record):
    real: float


class _Body(_Record):
    """A reference to the instruction that computes the result of a fold's or scan's body."""

    value: NonNegativeInt


class _Elements(_Record):
    elements: list[StrictBool] | list[StrictInt] | list[float]


class _Attributes(_Record):
    """An instruction's attributes. Each has the same type in every op; an op's type rule checks which are present."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Real | StrictInt] = Field(init=False)

    axes: list[_Size] | None = None
    axis: _Size | None = None
    data: _Elements | None = None
    dtype: Literal["float", "int", "bool"] | None = None
    function: _Name | None = None
    k: Annotated[_Size, Field(ge=1)] | None = None
    kind: _Name | None = None
    limit: _Size | None = None
    name: _Key | None = None
    normalized: StrictBool | None = None
    number: _Size | None = None
    place: StrictStr | None = None
    reverse: StrictBool | None = None
    shape: list[_Size] | None = None
    site: Annotated[_Size, Field(lt=2**31)] | None = None
    size: _Size | None = None
    spec: StrictStr | None = None
    start: _Size | None = None
    state: _Size | None = None
    step: _Body | None = None
    steps: list[_Body] | None = None
    stop: _Size | None = None


class _Instruction(_Record):
    op: str
    args: list[NonNegativeInt] = []
    attrs: _Attributes = _Attributes()


class _Port(_Record):
    name: _Name
    value: NonNegativeInt
    kind: GeometricType = "plain"
    default: NonNegativeInt | None = None
    optional: bool = False
    twin: _Name | None = None


class _Parameter(_Record):
    key: _Key
    value: NonNegativeInt
    init: Literal["constant", "normal", "uniform"]
    numbers: list[_Int64] | list[float]
    trainable: bool = True
    update: NonNegativeInt | None = None


class _Header(BaseModel):
    format: Literal["mpcompile-ir"]
    version: int


class _File(_Header, _Record):
    name: _Name
    order: tuple[_Name, ...] = ()
    aliases: tuple[tuple[_Key, _Key], ...] = ()
    inputs: list[_Port]
    parameters: list[_Parameter]
    outputs: list[_Port]
    instructions: list[_Instruction]


def _encode_attribute(x: Value, attr: Any, indices: dict[Value, int]) -> Any:
    """Returns the JSON record for the attribute `attr` of `x`. `indices` maps values to instruction indices."""
    if isinstance(attr, tuple):
        return [_encode_attribute(x, item, indices) for item in attr]
    if isinstance(attr, bytes):
        return _Elements(elements=b.get_const_array(x).ravel().tolist())
    if isinstance(attr, Value):
        return _Body(value=indices[attr])
    return _Real(real=attr) if isinstance(attr, float) else attr


def to_json(program: Program) -> str:
    """Returns the JSON text of `program`. Raises an IRError if `program` is invalid."""
    values = topological_sort_with_bodies(collect_all_values(verify_program(program)))
    indices = {x: i for i, x in enumerate(values)}

    def encode_port(x: Port) -> _Port:
        default = indices[x.default] if x.default else None
        return _Port(
            name=x.name,
            value=indices[x.value],
            kind=x.geometric_type,
            default=default,
            optional=x.optional,
            twin=x.source_input_name,
        )

    def encode_parameter(p: Parameter) -> _Parameter:
        init: Any = {"init": p.init.kind, "numbers": list(p.init.numbers)}
        update = indices[p.update] if p.update else None
        return _Parameter(key=p.key, value=indices[p.value], trainable=p.trainable, update=update, **init)

    def encode_instruction(x: Value) -> _Instruction:
        attrs = {name: _encode_attribute(x, attr, indices) for name, attr in sorted(x.attrs.items())}
        return _Instruction(op=x.op, args=[indices[arg] for arg in x.args], attrs=_Attributes(**attrs))

    file = _File(
        format="mpcompile-ir",
        version=FORMAT_VERSION,
        name=program.name,
        order=program.input_order,
        aliases=program.aliases,
        inputs=list(map(encode_port, program.inputs)),
        parameters=list(map(encode_parameter, program.parameters)),
        outputs=list(map(encode_port, program.outputs)),
        instructions=list(map(encode_instruction, values)),
    )
    return _format_one_record_per_line(file)


def _format_one_record_per_line(file: _File) -> str:
    """Returns `file` as JSON text, with each port, parameter and instruction on a separate line."""
    lists = [name for name, x in file if isinstance(x, list)]
    parts = [file.model_dump_json(exclude=set(lists), exclude_defaults=True)[:-1]]
    for name in lists:
        records = ",".join(f"\n  {record.model_dump_json(exclude_defaults=True)}" for record in getattr(file, name))
        parts.append(f'"{name}":[{records}]')
    return ",\n".join(parts) + "}\n"


class _Reader:
    """Builds the values of a file's instructions, and resolves references to them."""

    def __init__(self, instructions: list[_Instruction]) -> None:
        self.values: list[Value] = []
        for i, x in enumerate(instructions):
            try:
                require(CORE.admits_op(x.op), "there is no such op")
                attrs = {name: self.decode_attribute(x, attr) for name, attr in x.attrs if attr is not None}
                self.values.append(make(x.op, *map(self.get_value, x.args), **attrs))
            except (IRError, TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
                raise IRError(f"instruction {i}, `{x.op}`: {error}") from None

    def get_value(self, index: int) -> Value:
        require(index < len(self.values), f"{index} is not an earlier instruction")
        return self.values[index]

    def get_optional_value(self, index: int | None) -> Value | None:
        return None if index is None else self.get_value(index)

    def decode_attribute(self, x: _Instruction, attr: Any) -> Any:
        if isinstance(attr, list):
            return tuple(self.decode_attribute(x, item) for item in attr)
        if isinstance(attr, _Elements):
            return np.array(attr.elements, b.NUMPY_TYPES[str(x.attrs.dtype)]).tobytes()
        if isinstance(attr, _Body):
            return self.get_value(attr.value)
        return attr.real if isinstance(attr, _Real) else attr

    def decode_port(self, x: _Port) -> Port:
        return Port(
            x.name,
            self.get_value(x.value),
            x.kind,
            self.get_optional_value(x.default),
            optional=x.optional,
            source_input_name=x.twin,
        )

    def decode_parameter(self, p: _Parameter) -> Parameter:
        return Parameter(
            p.key,
            self.get_value(p.value),
            Init(p.init, tuple(p.numbers)),
            p.trainable,
            self.get_optional_value(p.update),
        )


def from_json(text: str | bytes) -> Program:
    """Returns the verified program that the JSON `text` encodes. Raises an IRError if `text` is invalid."""
    try:
        version = _Header.model_validate_json(text).version
        require(
            version == FORMAT_VERSION, f"the file has IR version {version}, but this release reads {FORMAT_VERSION}"
        )
        file = _File.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise IRError(f"not an IR file: {'.'.join(map(str, first['loc'])) or 'the text'}: {first['msg']}") from None
    reader = _Reader(file.instructions)
    inputs, outputs = (tuple(map(reader.decode_port, ports)) for ports in (file.inputs, file.outputs))
    parameters = tuple(map(reader.decode_parameter, file.parameters))
    program = verify_program(
        Program(file.name, inputs, parameters, outputs, input_order=file.order, aliases=file.aliases)
    )
    # Files of release 0.1.0 have no `variable` ops.
    is_marked = all(y.args[1].op == "variable" for y in reader.values if y.op == "grad")
    return program if is_marked else mark_variables(program)
