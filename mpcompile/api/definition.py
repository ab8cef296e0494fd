"""A layer's constructor arguments and original hyperparameters, and the cache of blueprints for its edited trees."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mpcompile.api.blueprint import Blueprint, Options
from mpcompile.driver.elaborate_and_check import Shapes
from mpcompile.elaborate import Instance

_MAX_CACHED_BLUEPRINTS = 16


@dataclass(eq=False)
class Definition:
    """The state that deep copies of a layer share, including its generated class and its compiled code.

    Pickles store this class's path and field names, so these must not change.
    """

    instance: Instance
    options: Options
    hyperparameters: Mapping[str, Any]
    """The original value of every hyperparameter."""
    input_shapes: Shapes = field(default_factory=dict)
    """The feature shapes of the inputs for which the parameters were created."""
    bases: tuple[type, ...] = ()
    """The PyTorch and PyG classes that the layer is an instance of."""
    origin: Blueprint | None = None
    """The blueprint of the unedited tree. A submodule has none: it is elaborated only when it is used alone."""
    origin_digest: str = ""
    """The digest of the unedited tree's description."""
    passed_inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """See `CompiledProgram.passed_inputs`. All of the layer's blueprints share this dict."""
    blueprints: dict[str, Blueprint] = field(default_factory=dict)
    traced_trees: dict[str, Any] = field(default_factory=dict)
    classes: dict[Any, type] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"blueprints": {}, "traced_trees": {}, "classes": {}}

    def __deepcopy__(self, memo: Any) -> "Definition":
        return self

    def copy_with(self, **changes: Any) -> "Definition":
        """Returns a copy with the fields in `changes` replaced, and with empty caches."""
        return replace(self, **changes, blueprints={}, traced_trees={}, classes={})

    def get_blueprint(self, digest: str, build: Callable[[], Blueprint]) -> Blueprint:
        """Returns the cached blueprint for `digest`, or else the result of `build`."""
        blueprint = self.blueprints.pop(digest, None) or build()
        self.blueprints[digest], blueprint.passed_inputs = blueprint, self.passed_inputs
        for stale_digest in list(self.blueprints)[:-_MAX_CACHED_BLUEPRINTS]:
            self.blueprints.pop(stale_digest, None)
        return blueprint
