"""Packs several values of one domain into one allocation, since each tensor costs microseconds of host time."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from mpcompile.ir import Value, make
from mpcompile.ir.stages import KERNEL
from mpcompile.ir.value import Op, Type

_WORD_BYTES = 8

# pack(*members; row_bytes): the members' arrays, concatenated, as 64-bit words. `row_bytes` holds the row size of each,
# so with n rows a member's offset is n times the sum of the preceding row sizes.
KERNEL.register_op(
    Op(
        "pack",
        lambda *members, row_bytes: Type("int", (sum(row_bytes) // _WORD_BYTES,), members[0].domain),
        None,
        category="structure",
    )
)


def pack_values(values: Sequence[Value], get_row_bytes: Callable[[Value], int]) -> list[Value]:
    """Returns `values` with those whose `get_row_bytes` is not 0 replaced by one pack for each domain."""
    groups: dict[Value | None, list[Value]] = defaultdict(list)
    for x in filter(get_row_bytes, values):
        groups[x.domain].append(x)
    packs = [make("pack", *members, row_bytes=tuple(map(get_row_bytes, members))) for members in groups.values()]
    return [*itertools.filterfalse(get_row_bytes, values), *packs]


def unpack_values(values: Iterable[Value]) -> list[Value]:
    """Returns `values` with each pack replaced by its members."""
    return [member for x in values for member in (x.args if x.op == "pack" else [x])]


def map_members(values: Iterable[Value]) -> dict[Value, Value]:
    """Maps each member of the packs among `values` to its pack."""
    return {member: x for x in values if x.op == "pack" for member in x.args}


def get_row_offset(pack: Value, member: Value) -> int:
    """Returns the sum of the row sizes, in bytes, of the members of `pack` before `member`."""
    return sum(pack.attrs["row_bytes"][: pack.args.index(member)])
