"""Specialises a layer that accepts bipartite graphs to graphs with one node set, for export."""

from collections.abc import Container
from dataclasses import replace

from mpcompile.ir import Program, Value
from mpcompile.ir.traversal import substitute_values
from mpcompile.runtime.signature import derive_signature


def merge_bipartite_node_sets(program: Program, retained_inputs: Container[str]) -> Program:
    """Returns `program` with its senders and receivers merged into one node set, or unchanged if they cannot be.

    They are merged if every receiver input defaults to its sender input, and none is in `retained_inputs`.
    """
    signature, ports = derive_signature(program), {port.name: port for port in program.inputs}
    pairs = {x.name: ports[x.partner].value for x in signature.arguments if x.partner}
    is_mergeable = all(ports[name].optional and ports[name].value.shape == x.shape for name, x in pairs.items())
    is_mergeable = is_mergeable and all(
        x.geometric_type == ports[x.partner].geometric_type for x in signature.arguments if x.partner
    )
    if not (pairs and is_mergeable) or any(name in retained_inputs for name in pairs):
        return program
    merged: dict[Value, Value] = {ports[name].value: x for name, x in pairs.items()}
    merged |= {
        receiver_value.row_domain: x.row_domain
        for receiver_value, x in merged.items()
        if receiver_value.row_domain is not x.row_domain
    }
    others = [port for port in program.inputs if port.name not in pairs]

    def substitute_merged(x: Value) -> Value:
        return substitute_values([x], merged)[0]

    inputs = (
        replace(port, value=substitute_merged(port.value), default=port.default and substitute_merged(port.default))
        for port in others
    )
    return replace(program.replace_values(merged), inputs=tuple(inputs))
