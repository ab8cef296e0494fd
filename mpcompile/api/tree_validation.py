"""Checks that a program reflects every edit of its module tree, so that none is silently ignored."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mpcompile.api.blueprint import Blueprint
from mpcompile.api.state import Scope, get_tensor
from mpcompile.api.tree_description import TreeDescription
from mpcompile.diagnostics import SpecError
from mpcompile.driver.elaborate_and_check import elaborate_with_inferred_shapes
from mpcompile.elaborate import Instance
from mpcompile.elaborate.descriptions import Unsupported
from mpcompile.elaborate.outline import join_key, list_prefixes


def check_tensors(tree: TreeDescription, blueprint: Blueprint) -> None:
    """Raises an error unless the tree holds every tensor of the program, and shares them as the program does."""
    name, is_lazy_root = blueprint.instance.name, tree.root._is_lazy
    for parameter in blueprint.program.parameters:
        owner_key, _, tensor_name = parameter.key.rpartition(".")
        for prefix in list_prefixes(owner_key):
            if prefix in tree.nodes and isinstance(description := tree.nodes[prefix].description, Unsupported):
                raise TypeError(description.message)
        owner = tree.nodes[owner_key].module if owner_key in tree.nodes else nn.Module()
        tensor = (vars(owner) | owner._parameters | owner._buffers).get(tensor_name)
        if not isinstance(tensor, Tensor | None):
            raise TypeError(f"`{parameter.key}` must be a tensor, not {type(tensor).__name__}")
        if tensor is not None and is_lazy(tensor) and not is_lazy_root:
            raise ValueError(f"the submodule `{owner_key}` has a size of -1; give it its real sizes")
        if tensor is None and tensor_name not in getattr(owner, "parametrizations", ()):
            raise ValueError(
                f"{name} needs `{parameter.key}` of shape {list(parameter.value.shape)}, but does not have it"
            )
        if tensor is not None and not is_lazy(tensor) and tensor.shape != parameter.value.shape:
            raise ValueError(
                f"`{parameter.key}` must have shape {list(parameter.value.shape)}, not {list(tensor.shape)}"
            )
    for alias, source in blueprint.program.aliases:
        if source in tree.nodes and (
            alias not in tree.nodes or tree.nodes[alias].module is not tree.nodes[source].module
        ):
            raise ValueError(f"the submodules `{alias}` and `{source}` share their weights; assign one module to both")


def check_buffer_updates(tree: TreeDescription, blueprint: Blueprint) -> None:
    """Raises an error if the program's training branch would update one buffer under two keys."""
    keys: dict[int, str] = {}
    for key in (parameter.key for parameter in blueprint.program.parameters if parameter.update):
        owner_key, _, name = key.rpartition(".")
        if (other_key := keys.setdefault(id(get_tensor(tree.nodes[owner_key].module, name)), key)) != key:
            raise ValueError(f"`{key}` and `{other_key}` are one buffer, which a compiled model cannot update twice")


def check_submodules(tree: TreeDescription, blueprint: Blueprint) -> None:
    """Raises an error for a submodule that was added or replaced, but that the program does not call."""
    run, name = blueprint.run_record, blueprint.instance.name
    read_keys = {parameter.key for parameter in blueprint.program.parameters}
    used_prefixes = {prefix for key in (*run.replaced_digests, *run.outline.layers) for prefix in list_prefixes(key)}
    aliases = {alias for alias, _ in blueprint.program.aliases}
    for key, node in tree.nodes.items():
        if not key or isinstance(node.description, Mapping) or aliases.intersection(list_prefixes(key)):
            continue
        parent_key = key.rpartition(".")[0]
        parent = tree.nodes[parent_key]
        if key not in used_prefixes and any(x.startswith(f"{key}.") for x in read_keys):
            parameter_keys = {join_key(key, x) for x, tensor in node.module._parameters.items() if tensor is not None}
            is_table = isinstance(node.description, Instance) and node.description.name in ("Linear", "Embedding")
            if not is_table or {x.removesuffix("_orig") for x in parameter_keys} - read_keys:
                raise ValueError(f"{name} reads the weights of `{key}` without calling it, so it cannot be replaced so")
        elif not node.is_original and parent_key in used_prefixes and key not in run.called_keys:
            is_in_container = isinstance(parent.description, Mapping) or key.rpartition(".")[2].isdecimal()
            is_function = key in run.replaced_digests and key not in run.outline.layers
            is_owned = isinstance(parent.module, Scope) or isinstance(parent.description, Mapping)
            is_reached = parent_key in run.called_keys or not parent_key or isinstance(parent.description, Mapping)
            if (is_in_container or key in run.replaced_digests) and is_owned and is_reached and not is_function:
                raise ValueError(f"{name} never calls the submodule `{node.path}`, so it would have no effect")


def _list_scalars(description: Any) -> Iterator[Any]:
    """Yields each scalar other than a boolean in the nested `description`."""
    if isinstance(description, Instance):
        description = [*description.args, description.kwargs, description.submodules or ()]
    if isinstance(description, Mapping):
        description = list(description.values())
    if isinstance(description, list | tuple):
        for item in description:
            yield from _list_scalars(item)
    elif not isinstance(description, bool):
        yield description


def _describes_edited_submodule(
    tree: TreeDescription, blueprint: Blueprint, key: str, name: str, constructed_keys: list[str]
) -> bool:
    """Returns whether the hyperparameter `name` of `key` records an edit of a submodule that it constructs."""
    node = tree.nodes[key]
    value, parts = node.assigned[name], {x.removeprefix(key).lstrip(".").partition(".")[0] for x in constructed_keys}
    if isinstance(value, bool) or value not in list(_list_scalars(node.description.submodules)):
        return False
    with suppress(SpecError):
        instance = TreeDescription(tree.root, reverted=(key, name), omitted={join_key(key, x) for x in parts})
        unedited = elaborate_with_inferred_shapes(
            instance.description, blueprint.options.allow, blueprint.resolved_shapes
        )
        return unedited.program.roots != blueprint.program.roots
    return True


def check_hyperparameters(tree: TreeDescription, blueprint: Blueprint) -> None:
    """Raises an error for an assigned hyperparameter whose only use was to construct submodules."""
    for key, node in tree.nodes.items():
        for name, value in node.assigned.items() if node.module._modules else ():
            with suppress(SpecError):
                instance = TreeDescription(tree.root, reverted=(key, name)).description
                reverted = elaborate_with_inferred_shapes(instance, blueprint.options.allow, blueprint.resolved_shapes)
                replaced = blueprint.run_record.replaced_digests
                changed = [x for x, digest in reverted.context.replaced_digests.items() if replaced.get(x) != digest]
                has_no_effect = changed and reverted.program.roots == blueprint.program.roots
                if has_no_effect and not _describes_edited_submodule(tree, blueprint, key, name, changed):
                    raise ValueError(
                        f"`{join_key(key, name)} = {value!r}` has no effect, since it is used only to construct the "
                        f"submodule `{changed[0]}`; change or replace that submodule"
                    )
