"""Caches a module tree's blueprint and tensor locations, with a guard that detects edits of the tree."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from mpcompile.api.blueprint import Blueprint
from mpcompile.api.definition import Definition
from mpcompile.api.hooks import has_global_observers, has_observers, has_weight_hooks, run_weight_hooks
from mpcompile.api.module_conversion import FUNCTION_CLASSES
from mpcompile.api.state import Scope
from mpcompile.api.tree_description import TreeDescription
from mpcompile.api.tree_guard import TreeGuard
from mpcompile.api.tree_validation import check_buffer_updates, check_hyperparameters, check_submodules, check_tensors
from mpcompile.diagnostics import TracebackSuppressor
from mpcompile.elaborate.descriptions import Unsupported, compute_digest
from mpcompile.elaborate.outline import list_prefixes

_MODELESS_CLASSES = {nn.Linear, nn.Embedding, nn.LayerNorm, nn.GRUCell, nn.LSTMCell, *FUNCTION_CLASSES.values()}


class _AttributeTable:
    """Reads a module's parametrized tensors by subscript."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __getitem__(self, name: str) -> Tensor:
        return getattr(self.module, name)


def _find_table(module: nn.Module, name: str) -> Any:
    """Returns the mapping that holds the tensor `name` of `module`."""
    tables = (module._parameters, module._buffers, vars(module))
    return next((table for table in tables if name in table), None) or _AttributeTable(module)


def _collect_modes(tree: TreeDescription) -> dict[str, bool] | None:
    """Returns the root's training mode and each one that differs from its parent's, or None if all are equal."""
    modes = {"": tree.root.training}
    for key, node in tree.nodes.items():
        if type(node.module) not in _MODELESS_CLASSES and not isinstance(node.description, dict | Unsupported):
            inherited = next(modes[prefix] for prefix in list_prefixes(key) if prefix in modes)
            if bool(node.module.training) != inherited:
                modes[key] = not inherited
    return modes if len(modes) > 1 else None


def get_structure_blueprint(tree: TreeDescription, definition: Definition) -> Blueprint:
    """Returns the checked blueprint for the tree's types, children and hyperparameters."""
    if tree.is_unedited and definition.origin:
        return definition.origin

    def build() -> Blueprint:
        blueprint = Blueprint(tree.description, definition.options, definition.input_shapes)
        check_hyperparameters(tree, blueprint)
        return blueprint

    blueprint = definition.get_blueprint(tree.digest, build)
    check_submodules(tree, blueprint)
    return blueprint


class Snapshot:
    """The validated blueprint of the module tree below `root`, and the location of each tensor that it reads."""

    def __init__(self, root: Any) -> None:
        definition: Definition = root._definition
        tree = TreeDescription(root)
        with TracebackSuppressor():
            structure = get_structure_blueprint(tree, definition)
        check_tensors(tree, structure)
        self.submodules = {
            key: node.module
            for key, node in tree.nodes.items()
            if key and not isinstance(node.description, Unsupported)
        }
        self.paths = {key: node.path for key, node in tree.nodes.items()}
        self.guard = TreeGuard(root, list(dict.fromkeys(self.submodules.values())))
        slots = [parameter.key.rpartition(".") for parameter in structure.program.parameters]
        self.owner_keys, self.names = [key for key, _, _ in slots], [name for _, _, name in slots]
        self.slots = [(_find_table(tree.nodes[key].module, name), name) for key, _, name in slots]
        self.hooked_keys = [x for x in dict.fromkeys(self.owner_keys) if x and has_weight_hooks(self.submodules[x])]
        self.hooked_modules = list(dict.fromkeys(self.submodules[key] for key in self.hooked_keys))
        self.unset_slots = [(x._parameters, name) for x in (root, *self.submodules.values()) for name in _list_unset(x)]

        observed = frozenset(key for key, module in self.submodules.items() if has_observers(module))
        for key in observed & {*self.owner_keys} - structure.run_record.outline.layers.keys():
            raise RuntimeError(
                f"a hook on `{key}` would never run, since {structure.instance.name} reads its weights without calling "
                "it; `with_outputs` returns any value of the model"
            )
        called = self.submodules.keys() & structure.run_record.outline.layers.keys()
        if called and has_global_observers():
            observed |= called
        modes = _collect_modes(tree)
        self.training: bool = bool(root.training or modes)
        """Whether a call runs the training branch of the blueprint's program."""

        def specialize(observed: frozenset[str]) -> Blueprint:
            """Returns the blueprint for the training modes, the extra outputs and the hooked submodules `observed`."""
            if not (modes or observed or root._extra_outputs):
                return structure
            instance = replace(structure.instance, modes=modes, observed=observed)
            with TracebackSuppressor():
                return definition.get_blueprint(
                    compute_digest([instance, root._extra_outputs]),
                    lambda: Blueprint(instance, structure.options, structure.resolved_shapes, root._extra_outputs),
                )

        self.blueprint = specialize(frozenset())
        if self.training:
            check_buffer_updates(tree, self.blueprint)
        self.observed_blueprint = specialize(observed) if observed else None
        """The blueprint that also returns the values that hooks read, if any submodule has such a hook."""

    def is_current(self, root: Any, state: list[Tensor]) -> bool:
        """Returns whether `root` still computes this snapshot's program on `state`. It runs no parametrization."""
        for (table, name), tensor in zip(self.slots, state, strict=True):
            if isinstance(table, dict) and table.get(name) is not tensor:
                return False
        latest = next((x for x in root._snapshots.snapshots if x.guard.is_valid(root)), None)
        latest = latest or root._snapshots.take_snapshot(root)
        return (latest.blueprint, latest.training, latest.submodules) == (
            self.blueprint,
            self.training,
            self.submodules,
        )

    def read_state(self, root: nn.Module) -> list[Tensor] | None:
        """Returns the program's parameters and buffers, or None if the tree has changed."""
        if not self.guard.is_valid(root):
            return None
        try:
            for table, name in self.unset_slots:
                if table[name] is not None:
                    return None
            for module in self.hooked_modules:
                run_weight_hooks(module)
            state = []
            for table, name in self.slots:
                if (tensor := table[name]) is None:
                    return None
                state.append(tensor)
        except KeyError:
            return None
        return state


def _list_unset(module: nn.Module) -> list[str]:
    """Returns the names of the parameters of `module` that are None."""
    return [name for name, tensor in module._parameters.items() if tensor is None]


class SnapshotCache:
    """The most recent snapshots of one tree, so that alternating between two modes needs no new snapshot.

    A copy or a pickle is empty. Pickles store this class's path, so it must not change.
    """

    _MAX_LENGTH = 4

    def __init__(self) -> None:
        self.snapshots: tuple[Snapshot, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return SnapshotCache, ()

    def take_snapshot(self, root: Scope) -> Snapshot:
        """Creates, caches and returns a snapshot of the current tree below `root`."""
        snapshot = Snapshot(root)
        # Older snapshots must not keep replaced submodules in memory.
        older = [x for x in self.snapshots if x.submodules == snapshot.submodules and not x.guard.is_valid(root)]
        self.snapshots = (snapshot, *older)[: self._MAX_LENGTH]
        return snapshot

    def read_state(self, root: Scope) -> tuple[Snapshot, list[Tensor]]:
        """Returns the snapshot of the current tree below `root`, and the tensors that its program takes."""
        for snapshot in self.snapshots:
            if (state := snapshot.read_state(root)) is not None:
                if snapshot is not self.snapshots[0]:
                    self.snapshots = (snapshot, *(x for x in self.snapshots if x is not snapshot))
                return snapshot, state
        snapshot = self.take_snapshot(root)
        if (state := snapshot.read_state(root)) is None:
            raise RuntimeError(f"{root._get_name()} was edited during a call")
        return snapshot, state
