"""Builds the metadata of an exported ONNX model."""

from typing import Any

import numpy as np
import onnx

from mpcompile import __version__, analysis
from mpcompile.backends.onnx import Metadata, get_eigen_inputs
from mpcompile.backends.onnx.metadata import Input, Symmetry, hash_sources
from mpcompile.elaborate import Instance, Module
from mpcompile.elaborate.sources import is_library
from mpcompile.ir import Program
from mpcompile.runtime.signature import derive_signature
from mpcompile.syntax import ast


def _get_hyperparameters(instance: Instance) -> dict[str, Any]:
    """Returns the arguments of `instance`, and the defaults of its other hyperparameters that are literals."""
    declared = instance.declaration.syntax.parameters
    defaults = {x.name.name: x.default.value for x in declared if isinstance(x.default, ast.Constant)}
    return defaults | instance.get_arguments()


def _convert_to_json(x: Any, modules: dict[str, Module]) -> Any:
    """Returns `x` as JSON-compatible values, and adds the `.mp` module of each layer in it to `modules`."""
    if isinstance(x, Instance):
        modules.setdefault(x.name, x.module)
        return {
            "layer": x.name,
            "hyperparameters": {k: _convert_to_json(v, modules) for k, v in _get_hyperparameters(x).items()},
        }
    if isinstance(x, list | tuple):
        return [_convert_to_json(item, modules) for item in x]
    return _convert_to_json(x.tolist(), modules) if isinstance(x, np.ndarray | np.generic) else x


def _collect_import_sources(root: Module, modules: dict[str, Module]) -> dict[str, str]:
    """Returns the source text of `modules` and of all transitive imports, except `root` and the standard library."""
    sources, worklist = {}, [*modules.items(), *root.imported_modules.items()]
    while worklist:
        name, module = worklist.pop()
        if module is not root and name not in sources and not is_library(module.source):
            sources[name] = module.source.text
            worklist += module.imported_modules.items()
    return sources


def _describe_inputs(model: onnx.ModelProto, program: Program) -> list[Input]:
    roles: dict[str, Any] = {x.name: x.role for x in derive_signature(program).arguments}
    roles |= {name: x.op for name, x in get_eigen_inputs(program).items()}
    geometric_types = {program_input.name: program_input.geometric_type for program_input in program.inputs}
    return [
        Input(
            name=x.name,
            role=roles.get(x.name, "seed"),
            dtype=onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type).name,
            shape=[axis.dim_param or axis.dim_value for axis in x.type.tensor_type.shape.dim],
            kind=geometric_types.get(x.name, "plain"),
        )
        for x in model.graph.input
    ]


def add_metadata(
    model: onnx.ModelProto,
    instance: Instance,
    checked_program: Program,
    exported_program: Program,
    include_source: bool,
    **build: str,
) -> None:
    """Adds the source hashes, hyperparameters, inputs and proved symmetries of `instance` to `model`.

    `checked_program` is the program as it was elaborated, and `build` has the target and precision.
    """
    analysis_result, modules = analysis.analyze_program(checked_program), dict[str, Module]()
    hyperparameters = _convert_to_json(instance, modules)["hyperparameters"]
    source, imports = instance.module.source.text, _collect_import_sources(instance.module, modules)
    metadata = Metadata(
        version=__version__,
        model=instance.name,
        target=build["target"],
        precision=build["precision"],
        **hash_sources(source, imports),
        source=source if include_source else None,
        imports=imports if include_source else None,
        hyperparameters=hyperparameters,
        inputs=_describe_inputs(model, exported_program),
        symmetry=Symmetry(
            proved=[x.name for x in analysis_result.proved],
            waived=sorted({x.code for x in analysis_result.suppressed_errors}),
        ),
    )
    model.producer_version = metadata.version
    onnx.helper.set_model_props(model, metadata.to_properties())
