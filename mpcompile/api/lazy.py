"""Lazy parameters (PyG's size -1), whose shapes are inferred from the first call or from a `state_dict`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, product
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from mpcompile.api.blueprint import Blueprint
from mpcompile.api.definition import Definition
from mpcompile.api.module import Model, install_definition
from mpcompile.api.snapshot import get_structure_blueprint
from mpcompile.api.state import Scope, get_tensor
from mpcompile.api.tree_building import define_layer, expose_hyperparameters
from mpcompile.api.tree_description import TreeDescription
from mpcompile.diagnostics import SpecError
from mpcompile.driver.elaborate_and_check import MAX_SHAPE_CANDIDATES, Shapes, iterate_sizes
from mpcompile.elaborate import instantiate
from mpcompile.elaborate.descriptions import Inherited, compute_digest, describe_layer
from mpcompile.elaborate.instances import Elaboration, elaborate_instance

_WIDTH_MULTIPLIERS = range(1, 17)
_LAZY_SIZE = "a size of -1"


class LazyModel(Model):
    """A model with uninitialised parameters. It becomes a `Model` once the widths of its inputs are known.

    Pickles store this class's path, so it must not change.
    """

    _is_lazy = True

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from mpcompile.api.tracing import run_first_call  # Deferred, since it imports Dynamo.

            return run_first_call(self, args, kwargs)
        blueprint = self._get_structure_blueprint()
        bound_arguments = blueprint.bind_arguments(args, kwargs)
        shapes, open_names = blueprint.get_open_input_shapes(bound_arguments), dict(blueprint.open_inputs)
        destination_shapes = {
            x.name: shapes[x.partner] for x in blueprint.binder.destination_inputs.values() if x.partner in shapes
        }
        new = self._build_blueprint(
            {name: shape for name, shape in destination_shapes.items() if name in open_names} | shapes
        )
        if not torch.compiler.is_compiling():
            # Validate first, since an invalid call must not fix the widths.
            new.binder.get_structure(bound_arguments, new.binder.get_device(bound_arguments))
        self._materialize_parameters(new)
        return self._run(args, kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        blueprint = self._get_structure_blueprint()
        keys = (p.key for p in blueprint.program.parameters)
        tensors = {key: state_dict.get(prefix + key) for key in keys}
        shapes = {key: tuple(x.shape) for key, x in tensors.items() if isinstance(x, torch.Tensor) and not is_lazy(x)}
        if lazy_shapes := [shapes[key] for key in shapes if is_lazy(get_tensor(*self._get_parent_module(key)))]:
            self._materialize_parameters(self._build_blueprint(_infer_input_shapes(blueprint, shapes, lazy_shapes)))
        Model._load_from_state_dict(self, state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Model.__setstate__(self, state)
        if "_reader" in state:
            assert self._definition.origin
            _defer_sizes(self, self._definition.origin)

    def _get_structure_blueprint(self) -> Blueprint:
        return get_structure_blueprint(TreeDescription(self), self._definition)

    def _build_blueprint(self, shapes: Shapes) -> Blueprint:
        """Returns a new blueprint of the current module tree for the input feature shapes `shapes`."""
        return Blueprint(TreeDescription(self).get_instance(), self._definition.options, shapes)

    def _materialize_parameters(self, new: Blueprint) -> None:
        """Gives the lazy tensors their shapes and initial values from the blueprint `new`, and becomes a `Model`.

        The parameters remain the same objects, so an optimizer may already hold them.
        """
        old, tree = self._get_structure_blueprint(), TreeDescription(self)
        is_unedited = tree.is_unedited

        def find_owner(key: str) -> tuple[nn.Module, str]:
            owner_key, _, name = key.rpartition(".")
            return tree.nodes[owner_key].module, name

        old_parameters = {p.key: p for p in old.program.parameters}
        for p in new.program.parameters:
            if p.key not in old_parameters or not (
                is_lazy(get_tensor(*find_owner(p.key))) or old_parameters[p.key].value.shape == p.value.shape
            ):
                raise ValueError(f"{old.instance.name} has other parameters at this width, so give it in place of -1")
        with torch.inference_mode(False):
            for p in new.program.parameters:
                scope, name = find_owner(p.key)
                if was_lazy := is_lazy(x := get_tensor(scope, name)):
                    x.materialize(p.value.shape)
                if isinstance(scope, Scope) and (was_lazy or p.init != old_parameters[p.key].init):
                    vars(scope)["_initial_values"][name] = p.init
                    scope._reset_tensor(name)
        for key, layer in self.named_modules():
            if key and isinstance(layer, Model) and key in new.run_record.outline.layers:
                _resolve_lazy_sizes(layer, define_layer(new.run_record.outline, key, new.options))
        origin = new if is_unedited else Blueprint(self._definition.instance, new.options, new.resolved_shapes)
        origin.passed_inputs = self._definition.passed_inputs
        install_definition(
            self, self._definition.copy_with(input_shapes=new.resolved_shapes, origin=origin, origin_digest="")
        )
        self._definition.origin_digest = TreeDescription(self).digest if is_unedited else ""


def _replace_arguments(
    layer: Model, arguments: Mapping[str, Any], attributes: Mapping[str, Any], shapes: Shapes
) -> None:
    """Overrides the constructor `arguments`, hyperparameter `attributes` and input `shapes` of `layer`."""
    old = layer._definition
    instance = replace(old.instance, kwargs={**old.instance.kwargs, **arguments})
    hyperparameters = {**old.hyperparameters, **attributes}
    install_definition(layer, old.copy_with(instance=instance, hyperparameters=hyperparameters, input_shapes=shapes))
    for name in attributes:
        vars(layer).pop(name, None)
    expose_hyperparameters(layer, attributes)


def _resolve_lazy_sizes(layer: Model, resolved: Definition) -> None:
    """Replaces each lazy size of the submodule `layer` with its value in the definition `resolved`."""
    names = [
        name for name, x in layer._definition.instance.kwargs.items() if isinstance(x, Inherited) and x == _LAZY_SIZE
    ]
    sizes = {name: resolved.instance.kwargs[name] for name in names}
    if layer._definition.origin is None:
        _replace_arguments(layer, sizes, sizes, resolved.input_shapes)


def _defer_sizes(model: Model, blueprint: Blueprint) -> None:
    """Marks as lazy each hyperparameter of a submodule of `model` that depends on the inputs' widths.

    Such a hyperparameter reads as -1, and the spec computes it at the next elaboration.
    """
    outline, submodules = blueprint.run_record.outline, dict(model.named_modules())
    other_results = [x.context.outline.layers for x in _elaborate_at_other_widths(blueprint)]
    for key in outline.layers.keys() & submodules.keys() - {""}:
        arguments = describe_layer(outline.layers[key]).kwargs
        variants = [describe_layer(layers[key]).kwargs for layers in other_results if key in layers]
        names = [
            name
            for name, x in arguments.items()
            if any(compute_digest(y.get(name)) != compute_digest(x) for y in variants)
        ]
        if not names:
            continue
        layer: Any = submodules[key]
        if not isinstance(layer, Model):  # PyTorch's classes cannot hold uninitialised parameters.
            parameters = [p for p in blueprint.program.parameters if p.key.rpartition(".")[0] == key]
            vars(layer)["_initial_values"] = {p.key.rpartition(".")[2]: p.init for p in parameters}
            definition = define_layer(outline, key, blueprint.options)
            for name in definition.hyperparameters:
                vars(layer).pop(name, None)
            install_definition(layer, definition)
            expose_hyperparameters(layer, definition.hyperparameters)
        pending = {name: Inherited(_LAZY_SIZE, arguments[name]) for name in names}
        _replace_arguments(layer, pending, dict.fromkeys(names, -1), {})
    model._definition.origin_digest = model._definition.origin_digest and TreeDescription(model).digest


def _elaborate_at_other_widths(blueprint: Blueprint) -> Iterator[Elaboration]:
    """Yields the elaborations that succeed with the width of all open inputs, or of a single one, doubled."""
    input_shapes = {program_input.name: program_input.value.shape for program_input in blueprint.program.inputs}
    current = {name: input_shapes[name] for name, _ in blueprint.open_inputs if input_shapes[name]}
    wider = {name: (*shape[:-1], 2 * shape[-1]) for name, shape in current.items()}
    for shapes in (wider, *(current | {name: wider[name]} for name in current)):
        with suppress(SpecError):
            yield elaborate_instance(blueprint.instance, shapes, blueprint.options.allow)


def _infer_parameter_shapes(blueprint: Blueprint, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """Returns each parameter's shape for the input `shapes`, or an empty dict if those shapes are invalid."""
    with suppress(SpecError):
        return {
            p.key: p.value.shape for p in instantiate(blueprint.instance, shapes, blueprint.options.allow).parameters
        }
    return {}


def _enumerate_input_shapes(blueprint: Blueprint, candidate_widths: list[int]) -> Iterator[Shapes]:
    """Yields shapes for the open inputs from combinations of `candidate_widths`, those of equal width first."""
    input_shapes = {program_input.name: program_input.value.shape for program_input in blueprint.program.inputs}
    names = [name for name, _ in blueprint.open_inputs if input_shapes[name]]
    for widths in islice(
        chain(([n] * len(names) for n in candidate_widths), product(candidate_widths, repeat=len(names))),
        MAX_SHAPE_CANDIDATES,
    ):
        yield {name: (*input_shapes[name][:-1], n) for name, n in zip(names, widths, strict=True)}


def _infer_input_shapes(
    blueprint: Blueprint, saved_shapes: Mapping[str, tuple[int, ...]], lazy_shapes: list[tuple[int, ...]]
) -> Shapes:
    """Returns input shapes for which the parameters have `saved_shapes`, or raises a RuntimeError.

    The search assumes that each dimension in `lazy_shapes` is a multiple of an input's width, optionally plus another
    size.
    """
    sizes = list(dict.fromkeys(n for shape in lazy_shapes for n in reversed(shape)))
    size_groups = [sizes, [n - other for n in sizes for other in (*sizes, *iterate_sizes(blueprint.instance), 1, 2, 3)]]
    widths = [n // k for group in size_groups for k in _WIDTH_MULTIPLIERS for n in group if n > 0 and n % k == 0]
    widths = list(dict.fromkeys(widths))
    for shapes in chain(_enumerate_input_shapes(blueprint, sizes), _enumerate_input_shapes(blueprint, widths)):
        if _infer_parameter_shapes(blueprint, shapes).items() >= saved_shapes.items():
            return shapes
    description = ", ".join(f"`{key}` of shape {list(shape)}" for key, shape in saved_shapes.items())
    raise RuntimeError(f"found no input width at which {blueprint.instance.name} has {description}")


def defer_lazy_parameters(model: Model) -> Model:
    """Returns `model`, with each parameter that depends on a size of -1 replaced by an uninitialised one."""
    blueprint = model._definition.origin
    assert blueprint
    if not blueprint.open_inputs or -1 not in iterate_sizes(blueprint.instance):
        return model
    other_results = [
        {p.key: p.value.shape for p in x.program.parameters} for x in _elaborate_at_other_widths(blueprint)
    ]
    lazy = [
        p
        for p in blueprint.program.parameters
        if any(x.get(p.key, p.value.shape) != p.value.shape for x in other_results)
    ]
    if lazy:
        _defer_sizes(model, blueprint)
        install_definition(model, model._definition, LazyModel)
    for p in lazy:
        scope, name = model._get_parent_module(p.key)
        if p.trainable:
            scope._parameters[name] = nn.UninitializedParameter()
        else:
            scope._buffers[name] = nn.UninitializedBuffer(dtype=scope._buffers[name].dtype)  # type: ignore[call-arg]
    return model
