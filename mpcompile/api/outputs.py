"""Packs a program's outputs into a call's return value: one tensor, a dict or a named tuple."""

from collections import namedtuple
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from mpcompile.runtime.binding import split_dict_entry, to_python_name


class OutputPacker:
    """Builds the return value of the model `model_name`, whose outputs are named `fields`."""

    def __init__(self, model_name: str, fields: tuple[str, ...]) -> None:
        self.fields = fields
        groups, keys = zip(*map(split_dict_entry, fields), strict=True)
        self.keys = keys if keys[0] and len(set(groups)) == 1 else None
        base: Any = namedtuple(f"{model_name}Output", map(to_python_name, fields), rename=True)  # type: ignore[misc]
        members = {"__slots__": (), "__reduce__": lambda self: (_restored, (model_name, fields, self[:]))}
        self.tuple_class = type(base.__name__, (base,), members)

    def pack_outputs(self, outputs: Sequence[Tensor]) -> Any:
        """Returns `outputs` as a dict if all are entries of one, else as a single tensor or a named tuple."""
        if self.keys:
            return dict(zip(self.keys, outputs, strict=True))
        return outputs[0] if len(outputs) == 1 else self.tuple_class(*outputs)


get_output_packer = lru_cache(maxsize=256)(OutputPacker)


def _restored(model_name: str, fields: tuple[str, ...], outputs: Sequence[Tensor]) -> Any:
    """Rebuilds a pickled named tuple of outputs. Pickles store this function's path, so it must not change."""
    return get_output_packer(model_name, fields).pack_outputs(outputs)
