"""Describes the current state of a module tree in the format that the elaborator takes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mpcompile.api.module_conversion import find_converter, overrides_computation
from mpcompile.api.state import Placeholder, Scope
from mpcompile.elaborate import Instance
from mpcompile.elaborate.descriptions import Inherited, Unsupported, compute_digest
from mpcompile.elaborate.outline import join_key

_UNSUPPORTED_MODULE_HELP = (
    "write it as a layer of a spec, or use a module that the documentation lists under 'Networks as arguments'"
)


@dataclass
class TreeNode:
    """One module of the tree with its description."""

    module: nn.Module
    description: Any
    is_original: bool
    """Whether its parent was constructed with a child of this name."""
    assigned: Mapping[str, Any]
    """The hyperparameters that differ from the original ones."""
    path: str
    """The name in `named_modules()`. It differs from the key below a list whose items are not named by their index."""


def convert_hyperparameter(x: Any, key: str = "") -> Any:
    """Returns the hyperparameter `x`, which will be stored under `key`, in the elaborator's format."""
    if isinstance(x, nn.Module):
        return TreeDescription(x, key).get_instance()
    if isinstance(x, Mapping):
        x = list(x.items())
    if isinstance(x, list | tuple):
        return [convert_hyperparameter(item, join_key(key, index)) for index, item in enumerate(x)]
    return x.tolist() if isinstance(x, Tensor) else getattr(x, "instance", x)


def read_hyperparameters(module: nn.Module) -> dict[str, Any]:
    """Returns the current value of each hyperparameter that the compiled layer `module` exposes as an attribute."""
    attributes, values = vars(module), dict[str, Any]()
    for name, original in attributes["_definition"].hyperparameters.items():
        is_tensor = name in attributes["_initial_values"]
        if name in module._parameters and isinstance(original, bool) and (name == "bias" or is_tensor):
            values[name] = module._parameters[name] is not None
        elif name in module._parameters and not is_tensor:
            values[name] = module._parameters[name]
        elif name in module._buffers and not is_tensor:
            values[name] = module._buffers[name]
        elif name in attributes and name != "training" and not is_tensor:
            values[name] = attributes[name]
    return values


def _find_unsupported_feature(module: nn.Module) -> str:
    """Returns a phrase that names a hook or override of `module` that cannot be compiled, or an empty string."""
    if "forward" in vars(module):
        return "has a `forward` attribute of its own"
    if module._backward_hooks or module._backward_pre_hooks:
        return "has a backward hook"
    if "_definition" in vars(module):
        subclasses = takewhile(lambda x: "_base" not in vars(x), type(module).__mro__)
        if any(map(overrides_computation, subclasses)):
            return f"has the Python subclass `{type(module).__name__}`"
    return ""


class TreeDescription:
    """The description of each module below `root`, and a digest that identifies the whole tree."""

    def __init__(
        self, root: Any, root_key: str = "", reverted: tuple[str, str] | None = None, omitted: Collection[str] = ()
    ) -> None:
        """Describes the tree below `root`, whose key is `root_key`.

        `reverted` names a key and one of its hyperparameters, which is described with its original value. The
        submodules whose keys are in `omitted` are excluded, so that the spec constructs them.
        """
        self.root, self.root_key, self.reverted, self.omitted = root, root_key, reverted, omitted
        self.nodes: dict[str, TreeNode] = {}
        """Parents come before their children. Nothing below a module that cannot be compiled is listed."""
        self.description = self._describe_module(root, root_key, root_key, True)
        definition = vars(root).get("_definition")
        self.digest = compute_digest(self.description)
        self.is_unedited = bool(definition and self.digest == definition.origin_digest)

    def get_instance(self) -> Any:
        """Returns the root's original instance if the tree is unedited, and otherwise its description."""
        return vars(self.root)["_definition"].instance if self.is_unedited else self.description

    def _describe_module(self, module: nn.Module, key: str, path: str, is_original: bool) -> Any:
        node = self.nodes[key] = TreeNode(module, None, is_original, {}, path)
        # PyTorch itself runs the hooks of the module that is called.
        if key and (feature := _find_unsupported_feature(module)):
            node.description = Unsupported(f"the submodule `{path}` {feature}, which cannot be compiled")
        elif "_definition" in vars(module):
            node.description = self._describe_layer(node, key)
        elif isinstance(module, Placeholder):
            node.description = module.description
        elif isinstance(module, Scope) or type(module) in (nn.ModuleList, nn.ModuleDict):
            node.description = self._describe_children(module, key)
        else:
            node.description = self._convert_module(module, key)
        return node.description

    def _describe_children(self, module: nn.Module, key: str) -> dict[str, Any]:
        original_names = vars(module).get("_original_children", ())
        removed = dict.fromkeys(name for name in original_names if name not in module._modules and not name.isdecimal())
        children = [(name, child) for name, child in module._modules.items() if name != "parametrizations"]
        descriptions: dict[str, Any] = removed
        for index, (name, child) in enumerate(children):
            # Iteration ignores the names of a list's items, which `add_module` and slicing choose freely.
            part = str(index) if isinstance(module, nn.Sequential | nn.ModuleList) else name
            keys = join_key(key, part), join_key(self.nodes[key].path, name)
            descriptions[part] = None if child is None else self._describe_module(child, *keys, name in original_names)
        return {part: x for part, x in descriptions.items() if join_key(key, part) not in self.omitted}

    def _convert_module(self, module: nn.Module, key: str) -> Any:
        """Returns the library equivalent of the PyTorch or PyG `module`, or an `Unsupported` with the reason."""
        convert, class_name = find_converter(type(module)), type(module).__name__
        path = self.nodes[key].path
        if any(map(is_lazy, module.parameters(recurse=False))):
            return Unsupported(f"the submodule `{path}` has uninitialised parameters", "give it its real sizes")
        if convert is None:
            return Unsupported(
                f"the submodule `{path}` is a Python `{class_name}`, which cannot be compiled", _UNSUPPORTED_MODULE_HELP
            )
        unsupported = f"the submodule `{path}` is a Python `{class_name}` with settings that cannot be compiled"
        return convert(module, self._describe_children(module, key)) or Unsupported(
            unsupported, _UNSUPPORTED_MODULE_HELP
        )

    def _describe_layer(self, node: TreeNode, key: str) -> Instance:
        """Returns the instance of the compiled layer in `node` with its current hyperparameters and children."""
        definition, values = vars(node.module)["_definition"], {}
        for name, x in read_hyperparameters(node.module).items():
            if (callable(x) and not hasattr(x, "instance")) or isinstance(x, Tensor | np.ndarray):
                message = f"the hyperparameter `{join_key(key, name)}` cannot be a Python `{type(x).__name__}`"
                values[name] = Unsupported(message, "assign a number, a list, a function's name or a module")
            else:
                values[name] = (
                    definition.hyperparameters[name] if (key, name) == self.reverted else convert_hyperparameter(x)
                )
        originals = definition.hyperparameters
        node.assigned = {name: x for name, x in values.items() if x != originals[name]}
        instance = definition.instance
        declared = {x.name for x in instance.declaration.hyperparameters}
        arguments = instance.get_arguments()
        # An unresolved lazy size reads as -1, which must not replace its argument.
        pending = {name for name, x in arguments.items() if isinstance(x, Inherited)} - node.assigned.keys()
        arguments |= {name: x for name, x in values.items() if name in declared - pending}
        if instance.declaration.is_function and not node.assigned:
            return instance
        for name in node.assigned.keys() - declared:
            arguments[name] = Unsupported(f"`{join_key(key, name)}` cannot be changed in a compiled {instance.name}")
        return replace(instance, args=(), kwargs=arguments, submodules=self._describe_children(node.module, key))
