"""Replaces the layers that a spec constructs by the submodules that the model has now, and records their calls."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mpcompile.elaborate import descriptions
from mpcompile.elaborate.context import Arguments, CallFrame
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.outline import SubmoduleCall, join_key
from mpcompile.elaborate.static_values import Builtin, Declaration, KeyedFunction, Layer, flatten_lists


def is_function(value: Any) -> bool:
    return isinstance(value, Builtin | Declaration | KeyedFunction | str)


def is_module_list(value: Any, is_stored: bool) -> bool:
    """Returns whether each item of `value` gets a submodule. `is_stored` says whether a `param` holds it."""
    if not isinstance(value, list):
        return False
    return any(
        (isinstance(x, Layer) and (is_stored or x.key is None)) or (is_stored and is_function(x))
        for x in flatten_lists(value)
    )


def substitute_submodule(frame: CallFrame, name: str, constructed: Any, is_stored: bool) -> Any:
    """Returns what the child `name` of the frame's layer is now, or `constructed` if no description replaces it."""
    assert frame.layer and frame.layer.key is not None
    entry: Any = frame.layer.submodules
    if entry is None or (not is_stored and name in frame.declaration.param_keys):
        return constructed
    if not name and not (isinstance(constructed, Layer) or is_module_list(constructed, is_stored)):
        return constructed
    for depth, part in enumerate(name.split(".") if name else ()):
        if isinstance(entry, descriptions.Unsupported):
            break
        if not isinstance(entry, Mapping) or part not in entry:
            was_removed = depth > 0 and isinstance(constructed, Layer) and not constructed.is_stored
            if was_removed:
                frame.context.removed_keys.append(join_key(frame.layer.key, name))
            return None if was_removed else constructed
        entry = entry[part]
    if is_stored:
        _release_hyperparameters(frame, constructed)
    return _substitute(frame, join_key(frame.layer.key, name), constructed, entry)


def _release_hyperparameters(frame: CallFrame, constructed: Any) -> None:
    """Marks the unstored layers in `constructed` as used, so that they get no weights under their first keys.

    The `param` whose value is being replaced would have moved them to its key.
    """
    for layer in flatten_lists(constructed):
        if isinstance(layer, Layer) and not layer.is_stored:
            frame.context.used_layers.add(layer.declaration_path)
            _release_hyperparameters(frame, list(layer.arguments.values()))


def _substitute(frame: CallFrame, key: str, constructed: Any, entry: Any) -> Any:
    """Returns the submodule at `key`: `constructed`, with the replacements that the description `entry` specifies."""
    if isinstance(constructed, Layer) and constructed.is_alias:
        return constructed
    if entry is None and constructed is not None:
        frame.context.removed_keys.append(key)
    if not isinstance(entry, Mapping):
        digest = descriptions.compute_digest(descriptions.describe_object(constructed))
        # A hyperparameter that a `param` stores under its own key has been replaced once already.
        is_replaced = constructed.key == key if isinstance(constructed, Layer) else constructed == entry
        if is_replaced and key in frame.context.replaced_digests:
            return constructed
        if frame.context.replaced_digests.setdefault(key, digest) != digest:
            message = f"each call constructs the submodule `{key}` with other hyperparameters, so it cannot be edited"
            raise ElaborationError("argument", message, "use an instance for each call")
        return descriptions.build_object(frame, entry, constructed)
    if isinstance(constructed, Layer):
        return constructed if constructed.is_stored else replace(constructed, submodules=entry)
    names = [name for name in entry if name.isdecimal()]
    if not (isinstance(constructed, list) or (constructed is None and names)):
        return constructed
    if names != [str(index) for index in range(len(names))]:
        raise ElaborationError("argument", f"the items of the submodule `{key}` must be numbered 0, 1, 2 and so on")
    originals, items = dict(enumerate(constructed or ())), []
    for index, name in enumerate(names):
        item = entry[name]
        if isinstance(item, descriptions.Inherited) and item.position in originals:
            items.append(originals[item.position])
        else:
            items.append(_substitute(frame, join_key(key, name), originals.get(index), item))
    return items


def attach_key(frame: CallFrame, key: str, value: Any) -> Any:
    """Returns a function as a `KeyedFunction` if its submodule has a hook or a mode of its own, else `value`."""
    is_needed = key in frame.context.observed_keys or key in frame.context.modes
    return KeyedFunction(value, key) if key and is_needed and is_function(value) else value


@contextmanager
def enter_submodule(frame: CallFrame, key: str, arguments: Arguments) -> Iterator[SubmoduleCall]:
    """Runs a call of the submodule `key` in its mode. The caller completes the yielded record with the result."""
    context = frame.context
    call = SubmoduleCall(
        key, [x.value for x in arguments.positional], {name: x.value for name, x in arguments.named.items()}
    )
    is_observed = key in context.observed_keys and key != context.current_key
    if is_observed and any(caller.set_context.keyword == "fold" for caller in frame.iterate_frames()):
        raise ElaborationError("placement", f"the submodule `{key}` has a hook, but it is called inside a fold")
    outer_key, context.current_key, earlier_errors = context.current_key, key, set(context.errors)
    context.called_keys.add(key)
    try:
        yield call
    finally:
        context.current_key = outer_key
        for span in context.errors.keys() - earlier_errors if key in context.replaced_digests else ():
            note = ("note", f"in a call of the submodule `{key}`")
            context.errors[span] = replace(context.errors[span], notes=(*context.errors[span].notes, note))
    if is_observed and call not in context.observed_calls:
        context.observed_calls.append(call)
