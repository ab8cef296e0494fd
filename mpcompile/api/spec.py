"""Loads specs, and exposes their declarations as constructors of modules."""

import inspect
import os
from collections.abc import Iterable
from typing import Any

from mpcompile.api.backend_registry import validate_backend
from mpcompile.api.blueprint import Options
from mpcompile.api.lazy import defer_lazy_parameters
from mpcompile.api.module import Model
from mpcompile.diagnostics import SUPPRESSIBLE_CODES, TracebackSuppressor, format_name_suggestion
from mpcompile.elaborate import Instance, Module, Source, load_module, read_module
from mpcompile.runtime.binding import to_python_name
from mpcompile.syntax.keywords import normalize_name


class Constructor:
    """A declaration of a spec. Calling it with hyperparameters returns a `torch.nn.Module`."""

    def __init__(self, instance: Instance, options: Options) -> None:
        self.instance, self.options = instance, options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Model:
        names = {to_python_name(x.name): x.name for x in self.instance.declaration.hyperparameters}
        kwargs = {names.get(name, name): x for name, x in kwargs.items()}
        with TracebackSuppressor():
            return defer_lazy_parameters(
                Model(Instance(self.instance.module, self.instance.name, args, kwargs), self.options)
            )

    @property
    def __signature__(self) -> inspect.Signature:
        parameters, optional = [], False
        for x in self.instance.declaration.hyperparameters:
            optional = optional or not x.required
            default = ... if optional else inspect.Parameter.empty
            parameters.append(
                inspect.Parameter(to_python_name(x.name), inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
            )
        return inspect.Signature(parameters)

    def __repr__(self) -> str:
        names = ", ".join(x.name for x in self.instance.declaration.hyperparameters)
        return f"<{self.instance.declaration.keyword} {self.instance.name}({names})>"


class Spec:
    """A loaded file. Each declaration that it defines or imports is available as an attribute and by subscript."""

    def __init__(self, module: Module, backend: str, allow: str | Iterable[str]) -> None:
        validate_backend(backend)
        codes = (allow,) if isinstance(allow, str) else tuple(allow)
        for code in set(codes) - SUPPRESSIBLE_CODES:
            raise ValueError(f"`allow` takes the codes {', '.join(sorted(SUPPRESSIBLE_CODES))}, not {code!r}")
        self.__file = module.source.file
        names = module.exports
        self.__members = {name: Constructor(Instance(module, name), Options(backend, codes)) for name in names}

    def __getitem__(self, name: str) -> Constructor:
        return self.__members[normalize_name(name)]

    def __getattr__(self, name: str) -> Constructor:
        if name.startswith(("__", "_Spec__")):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError:
            hint = (
                format_name_suggestion(name, self.__members)
                or f"it has {', '.join(self.__members) or 'no declarations'}"
            )
            raise AttributeError(f"{self.__file} has no `{name}`; {hint}") from None

    def __dir__(self) -> list[str]:
        return list(self.__members)

    def __iter__(self) -> Any:
        return iter(self.__members)

    def __repr__(self) -> str:
        return f"<Spec {self.__file}: {', '.join(self.__members)}>"


def load(path: str | os.PathLike[str], *, backend: str = "auto", allow: str | Iterable[str] = ()) -> Spec:
    """Loads the `.mp` file `path`, or a module of the standard library such as `"std.aggr"`.

    `backend` is `"auto"` for generated kernels or `"torch"` for PyTorch's operators. `allow` suppresses diagnostic
    codes.
    """
    with TracebackSuppressor():
        return Spec(read_module(path), backend, allow)


def loads(text: str, *, backend: str = "auto", allow: str | Iterable[str] = ()) -> Spec:
    """Loads a spec from the string `text`, with the options of `load`. Imports resolve in the working directory."""
    if not isinstance(text, str):
        raise TypeError(f"`loads` takes a spec's text, not {type(text).__name__}; `load` reads a file")
    with TracebackSuppressor():
        return Spec(load_module(Source("<string>", text)), backend, allow)
