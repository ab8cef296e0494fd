"""The `torch.nn.Module` for a spec's declaration. Its current module tree determines the program that it runs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_tracing
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx.proxy import Proxy, TraceError

from mpcompile.analysis.receptive import ReceptiveField
from mpcompile.api.blueprint import Blueprint, Options
from mpcompile.api.definition import Definition
from mpcompile.api.hooks import run_observers, run_weight_hooks
from mpcompile.api.snapshot import Snapshot, SnapshotCache
from mpcompile.api.state import Scope
from mpcompile.api.torch_classes import link_pyg_classes
from mpcompile.api.tree_building import build_submodules, copy_containers, define_layer, expose_hyperparameters
from mpcompile.api.tree_description import TreeDescription, convert_hyperparameter, read_hyperparameters
from mpcompile.diagnostics import SpecError
from mpcompile.driver.elaborate_and_check import emit_warnings
from mpcompile.elaborate import Instance
from mpcompile.explain.diagram import build_diagram
from mpcompile.explain.svg import render_svg
from mpcompile.runtime.dispatch_modes import is_recording_mode_active


class Model(Scope):
    """A layer or model of a spec with its hyperparameters and weights. `spec.Name(...)` creates one.

    Pickles store this class's path and the names of its instance attributes, so these must not change.
    """

    _definition: Definition
    _snapshots: SnapshotCache
    _base: "type[Model]"
    _extra_outputs: tuple[str, ...] = ()
    _is_lazy = False

    def __init__(self, instance: Instance, options: Options) -> None:
        super().__init__()
        names = [x.name for x in instance.declaration.hyperparameters]
        args = [convert_hyperparameter(x, names[i] if i < len(names) else str(i)) for i, x in enumerate(instance.args)]
        kwargs = {name: convert_hyperparameter(x, name) for name, x in instance.kwargs.items()}
        blueprint = Blueprint(Instance(instance.module, instance.name, args, kwargs), options)
        emit_warnings(blueprint.warnings)
        for parameter in blueprint.program.parameters:
            self._declare_parameter(parameter)
        self._register_aliases(blueprint)
        self._build_tree(blueprint)
        for name, x in instance.get_arguments().items():
            layers = list(_iterate_layers(name, x))
            for key, layer in layers:
                self._register_layer_argument(blueprint, key, layer)
            if name in vars(self) and name != "training" and not layers and isinstance(x, tuple | dict):
                vars(self)[name] = copy_containers(x)
        self._register_aliases(blueprint)
        self._definition.origin_digest = TreeDescription(self).digest

    def _build_tree(self, blueprint: Blueprint, base: "type[Model] | None" = None) -> None:
        """Assigns classes and hyperparameter attributes to this module and its submodules, from `blueprint`."""
        outline = blueprint.run_record.outline
        build_submodules(self, outline, blueprint.options, install_definition)
        definition = define_layer(outline, "", blueprint.options).copy_with(
            instance=blueprint.instance,
            input_shapes=blueprint.resolved_shapes,
            origin=blueprint,
            passed_inputs=blueprint.passed_inputs,
        )
        install_definition(self, definition, base)
        expose_hyperparameters(self, definition.hyperparameters)

    def _register_aliases(self, blueprint: Blueprint) -> None:
        """Registers each shared submodule under the additional keys that the program of `blueprint` gives it."""
        scopes = dict(self.named_modules(remove_duplicate=False))
        for key, source in blueprint.program.aliases:
            if source in scopes:
                self._register_submodule(key, scopes[source])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickles the model by its definition, since its generated class cannot be imported by name."""
        return _create_blank, (self._definition, self._base, self._extra_outputs), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        if "_reader" in state:  # Release 0.1.0 stored a blueprint, and plain scopes for all submodules.
            del vars(self)["_reader"]
            self._build_tree(vars(self).pop("_blueprint"), self._base)

    def _register_submodule(self, key: str, module: nn.Module) -> None:
        scope, name = self._get_parent_module(key)
        scope._modules[name] = module

    def _register_layer_argument(self, blueprint: Blueprint, name: str, layer: nn.Module) -> None:
        """Registers `layer`, the value of the hyperparameter `name`, as a submodule.

        If the spec copies the layer, each copy receives its weights instead.
        """
        if any(map(nn.parameter.is_lazy, layer.state_dict().values())):
            raise ValueError(f"the layer passed as `{name}` has a size of -1; give it its real sizes")
        scopes, layers = dict(self.named_modules(remove_duplicate=False)), blueprint.run_record.outline.layers
        keys = [
            key
            for origin, key in blueprint.program.layer_prefixes
            if origin == name and key in scopes and key in layers
        ]
        shapes = _get_shapes(layer)
        if len(keys) == 1 and keys[0] and not layers[keys[0]].original_arguments:
            return self._register_submodule(keys[0], layer)
        keys = [key for key in keys if _get_shapes(scopes[key]) == shapes]
        if shapes and not keys:
            raise ValueError(f"{self._get_name()} keeps no single copy of the weights of the layer passed as `{name}`")
        for key in keys:
            _copy_state(layer, scopes[key])
        if not keys and isinstance(convert_hyperparameter(layer), str):
            self._register_function_argument(blueprint, name, layer)

    def _register_function_argument(self, blueprint: Blueprint, name: str, layer: nn.Module) -> None:
        """Registers `layer`, a module such as `nn.ReLU()` that the spec treats as a function, as a submodule.

        Its key is that of the hyperparameter or list item `name`.
        """
        lists, position = blueprint.run_record.outline.lists, name.rpartition(".")[2]
        if name in vars(self) and name != "training":
            del vars(self)[name]
            self._modules[name] = layer
            vars(self)["_original_children"] += (name,)
        elif name.rpartition(".")[0] in lists:
            self._register_submodule(name, layer)
        elif isinstance(self, nn.Sequential):
            self._register_submodule(position, layer)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Returns `nn.Module.named_modules`, after linking the layer classes to their PyG base classes.

        PyG's tools find layers through this method, and PyG may have been imported after the model was created.
        """
        if not is_dynamo_compiling():
            link_pyg_classes()
        return super().named_modules(*args, **kwargs)

    @property
    def _blueprint(self) -> Blueprint:
        """The blueprint for the current module tree."""
        return self._snapshots.take_snapshot(self).blueprint

    def _read_evaluation_state(self) -> list[Tensor]:
        """Returns the tensors of `_blueprint.program.parameters`, without updating any parametrization's state."""
        modes = {module: module.training for module in self.modules()}
        try:
            with torch.no_grad():
                run_weight_hooks(self.eval())
                return self._snapshots.read_state(self)[1]
        finally:
            for module, training in modes.items():
                module.training = training

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the program of the current module tree on `args` and `kwargs`, or records it if a tracer is active."""
        is_traced = is_compiling() or _is_tracing() or is_recording_mode_active()
        if is_traced and is_dynamo_compiling():
            from mpcompile.api.tree_tracing import trace_tree  # Deferred, since it imports Dynamo.

            return trace_tree(self, args, kwargs)
        snapshot, state = self._snapshots.read_state(self)
        try:
            if is_traced or snapshot.observed_blueprint:
                return _run_snapshot(self, snapshot, state, args, kwargs, is_traced)
            return snapshot.blueprint.run(snapshot.training, state, args, kwargs)
        except ValueError as shape_error:
            # The guard ignores parameter shapes. The runner checks them, so retry if the blueprint has changed.
            try:
                is_unchanged = self._blueprint is snapshot.blueprint
            except SpecError as spec_error:
                raise shape_error from spec_error
            if is_unchanged:
                raise
        return _run_snapshot(self, *self._snapshots.read_state(self), args, kwargs, is_traced)

    def with_outputs(self, *names: str) -> "Model":
        """Returns a view of this model, on the same submodules and attributes, that also outputs the values `names`.

        A name is one that `mpcompile explain` lists, or a submodule's key and a name in its body, as in "conv1.alpha".
        """
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"`with_outputs` takes names such as 'conv1.alpha', not a {type(name).__name__}")
        if self._base is not Model:
            raise RuntimeError("a size of -1 is not known yet: call the model once before `with_outputs`")
        view = _create_blank(self._definition, Model, (*self._extra_outputs, *names))
        if nn.utils.parametrize.is_parametrized(self):
            view.__class__ = type(type(self).__name__, (type(view), type(self)), {})
        object.__setattr__(view, "__dict__", vars(self))
        self._snapshots.take_snapshot(view)
        return view

    def receptive_field(self) -> ReceptiveField:
        """Returns how far from a node its outputs depend on the graph, in the current mode, for any optional inputs."""
        snapshot = self._snapshots.take_snapshot(self)
        return snapshot.blueprint.receptive_field(snapshot.training)

    def _repr_svg_(self) -> str:
        """Returns an SVG diagram of the model, which notebooks display."""
        return render_svg(build_diagram(self._blueprint.program))

    def _get_name(self) -> str:
        return self._definition.instance.name

    def extra_repr(self) -> str:
        arguments, originals = self._definition.instance.get_arguments(), self._definition.hyperparameters
        current = {
            k: x for k, x in read_hyperparameters(self).items() if k in arguments or repr(x) != repr(originals[k])
        }
        settings = (
            f"{name}={_format_hyperparameter(x)}"
            for name, x in (arguments | current).items()
            if name not in self._modules
        )
        return ", ".join(filter(None, [*settings, Scope.extra_repr(self)]))


def _run_snapshot(
    root: Model, snapshot: Snapshot, state: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], is_traced: bool
) -> Any:
    """Runs or traces the program of `snapshot`, calls the submodules' hooks, and returns the model's result."""
    blueprint = snapshot.observed_blueprint or snapshot.blueprint
    if is_traced:
        from mpcompile.api.tracing import trace_call  # Deferred, since it imports Dynamo.

        result = trace_call(blueprint, snapshot.training, state, args, kwargs)
    else:
        result = blueprint.run(snapshot.training, state, args, kwargs)
    if blueprint is snapshot.blueprint:
        return result
    is_unedited = partial(snapshot.is_current, root, state)
    for key, call_args, call_kwargs, output in result.calls:
        run_observers(snapshot.paths[key], snapshot.submodules[key], call_args, call_kwargs, output, is_unedited)
    return result.result


def _create_forward(definition: Definition) -> Any:
    """Returns a new `forward` method with the signature and docstring of the model in `definition`."""

    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return module._run(args, kwargs)
        except SpecError as error:
            error.clear_traceback()
            raise
        except (TraceError, TypeError):
            if isinstance(args, Proxy) or any(isinstance(x, Proxy) for x in (*args, *kwargs.values())):
                raise TraceError(
                    f"`torch.fx` and PyG's `to_hetero` cannot trace into the compiled model {module._get_name()}; "
                    "apply `to_hetero` to a Python module that calls compiled layers, or use named sets in the spec"
                ) from None
            raise

    # `torch.compile` counts its recompilations by code object, so each model needs a separate one.
    forward.__code__ = forward.__code__.replace(co_qualname=f"{definition.instance.name}.forward")
    if origin := definition.origin:
        forward.__signature__ = origin.binder.build_python_signature()  # type: ignore[attr-defined]
        outputs = ", ".join(output.name for output in origin.program.outputs)
        forward.__doc__ = (
            f"{origin.binder.format_usage()} -> {outputs}\n\nOne PyG `Data` or dict may stand for the arguments."
        )
    return forward


def _get_class(definition: Definition, base: type[Model], extra_outputs: tuple[str, ...] = ()) -> Any:
    """Returns the subclass of `base` for `definition` and `extra_outputs`, which is created on first use.

    As with hand-written modules, each model has a separate class with a separate `forward`.
    """
    if (base, extra_outputs) not in definition.classes:
        link_pyg_classes()
        forward = _create_forward(definition)
        members = {"forward": forward, "__doc__": forward.__doc__, "_base": base, "_extra_outputs": extra_outputs}
        definition.classes[base, extra_outputs] = type(definition.instance.name, (base, *definition.bases), members)
    return definition.classes[base, extra_outputs]


def install_definition(scope: Scope, definition: Definition, base: type[Model] | None = None) -> None:
    """Changes `scope` in place into a compiled layer of the class for `definition`."""
    scope.__class__ = _get_class(definition, base or Model)
    vars(scope).update(_definition=definition, _snapshots=SnapshotCache())


def _create_blank(definition: Definition, base: type[Model], extra_outputs: tuple[str, ...]) -> Model:
    """Returns an uninitialised instance of the class for `definition`. Pickles store this function's path."""
    return object.__new__(_get_class(definition, base, extra_outputs))


def _blank(blueprint: Blueprint, base: type[Model]) -> Model:
    """Returns an uninitialised model for a pickle of release 0.1.0, which `Model.__setstate__` completes.

    Those pickles store this function's path, so it must not change.
    """
    return object.__new__(type(blueprint.instance.name, (base,), {"_base": base}))


def _iterate_layers(key: str, x: Any) -> Iterator[tuple[str, nn.Module]]:
    """Yields the key and module of each `nn.Module` in `x`, a possibly nested list that is stored under `key`."""
    if isinstance(x, nn.Module):
        yield key, x
    elif isinstance(x, list | tuple):
        for i, item in enumerate(x):
            yield from _iterate_layers(f"{key}.{i}", item)


def _get_shapes(scope: nn.Module) -> dict[str, Any]:
    return {key: x.shape for key, x in scope.state_dict().items()}


def _copy_state(source: nn.Module, target: nn.Module) -> None:
    """Copies the weights, their `requires_grad` flags and the training modes from `source` to `target`."""
    target.load_state_dict(source.state_dict())
    tensors = source.state_dict(keep_vars=True)
    for key, parameter in target.named_parameters():
        parameter.requires_grad_(tensors[key].requires_grad)
    modes = {key: module.training for key, module in source.named_modules()}
    for key, module in target.named_modules():
        module.training = modes.get(key, source.training)


def _format_hyperparameter(x: Any) -> str:
    if isinstance(x, Instance):
        arguments = [
            *map(_format_hyperparameter, x.args),
            *(f"{name}={_format_hyperparameter(item)}" for name, item in x.kwargs.items()),
        ]
        return f"{x.name}({', '.join(arguments)})"
    return f"[{', '.join(map(_format_hyperparameter, x))}]" if isinstance(x, list) else repr(x)
