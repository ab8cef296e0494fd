"""Random inputs for the cases of `conv_cases`: directed multigraphs with self-loops and isolated nodes."""

import torch

from tests.support.conv_cases import METADATA

SHAPES = {"x": [4], "x_0": [4], "pos": [3], "normal": [3], "edge_attr": [3], "hyperedge_attr": [4]}


def generate_edge_index(source_count, destination_count, repeated_loops):
    """Returns a random edge index of two disconnected halves, in which node 1 is isolated and node 0 has a self-loop.

    `repeated_loops` duplicates that self-loop.
    """
    pairs = torch.cartesian_prod(torch.arange(source_count), torch.arange(destination_count))
    is_same_half = (pairs[:, 0] < source_count // 2) == (pairs[:, 1] < destination_count // 2)
    pairs = pairs[is_same_half & (pairs != 1).all(1) & (pairs[:, 0] != pairs[:, 1])]
    sampled = pairs[torch.randint(len(pairs), [2 * source_count])]
    loops = torch.tensor([[0, 0], [2, 2], *[[0, 0]] * repeated_loops])
    edges = torch.cat([sampled, sampled[:3], loops, pairs[-1:]])
    return edges[torch.randperm(len(edges))].T.contiguous()


class ConvInputs:
    """Random inputs for `case` on `node_count` nodes. `tensors` is keyed by the input names of an ONNX export."""

    def __init__(self, case, node_count):
        self.tokens = [token.partition(":")[::2] for token in case.inputs]
        names = [name for name, _ in self.tokens]
        is_bipartite = any(name.endswith("_dst") or name in ("size", "hyperedge_index") for name in names)
        self.size = (node_count, node_count - 3 if is_bipartite else node_count)
        # PyG keeps only the last of several weighted self-loops at one node.
        self.edges = generate_edge_index(*self.size, "edge_weight" not in names and case.name != "PDNConv")
        self.tensors = {}
        for name, shape in self.tokens:
            self.tensors |= self._generate_tensors(name.rstrip("="), [int(n) for n in shape.split(",") if n])

    def _generate_tensors(self, name, shape):
        """Returns the random tensors of the input `name`, keyed by ONNX input name. An empty `shape` is the default."""
        source_count, destination_count = self.size
        counts = {node_type: source_count - i for i, node_type in enumerate(METADATA[0])}
        if name == "x_dict":
            return {f"x_dict__{node_type}": torch.randn(n, 4) for node_type, n in counts.items()}
        if name == "edge_index_dict":
            return {"__".join([name, *r]): generate_edge_index(counts[r[0]], counts[r[2]], True) for r in METADATA[1]}
        if name in ("-", "size"):
            return {}
        is_on_destinations = name.endswith("_dst") or name.startswith("hyperedge_")
        row_count = (
            self.edges.shape[1]
            if name.startswith("edge_")
            else destination_count
            if is_on_destinations
            else source_count
        )
        if name.endswith("edge_index"):
            return {name: generate_edge_index(*self.size, True) if name == "neg_edge_index" else self.edges}
        if name.endswith("_type"):
            return {name: torch.randint(3, [row_count])}
        if name.endswith("_weight") or name == "lambda_max":
            return {name: 0.5 + torch.rand(2 if name == "lambda_max" else row_count)}
        if name == "batch":
            return {name: (torch.arange(row_count) >= row_count // 2).long()}
        sample = torch.rand if name == "edge_attr" else torch.randn
        return {name: sample(row_count, *(shape or SHAPES[name.removesuffix("_dst")]))}

    def call_layer(self, layer, tensors):
        """Calls `layer` on `tensors` with PyG's calling convention, and returns the list of its outputs."""
        args, kwargs = [], {}
        for name, _ in self.tokens:
            if name.endswith("="):
                kwargs[name[:-1]] = tensors[name[:-1]]
            elif name.endswith("_dst"):
                args[-1] = (args[-1], tensors[name])
            elif name.endswith("_dict"):
                keys = METADATA[name != "x_dict"]
                args.append({k: tensors["__".join([name, *([k] if name == "x_dict" else k)])] for k in keys})
            else:
                args.append(self.size if name == "size" else tensors.get(name))
        if any(name == "size" for name, _ in self.tokens):
            args[0] = (args[0], None)
        out = layer(*args, **kwargs)
        return [y for _, y in sorted(out.items()) if y is not None] if isinstance(out, dict) else [out]
