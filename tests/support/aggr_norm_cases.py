"""Test cases for `std.aggr` and `std.norm`, in the format of `conv_cases`."""

import torch
import torch_geometric.nn as pyg

from tests.support.conv_cases import DEGREES, SCALERS, LayerCase, build_mlp

AGGREGATION_INPUTS, BATCHED_INPUTS, TYPED_INPUTS = "x index dim_size=", "x batch", "x type_vec"
ORDER_DEPENDENT = ("LSTMAggregation", "GRUAggregation", "MLPAggregation")


def is_compared_per_segment(case):
    """Returns whether PyG's layer for `case` must be called on one segment at a time.

    For these layers, PyG's result for one segment depends on the other segments of the batch.
    """
    return case.name in ("LSTMAggregation", "GRUAggregation", "EquilibriumAggregation") or "nearest" in case.args


def make_multi_case(mode, **options):
    return LayerCase("MultiAggregation", AGGREGATION_INPUTS, ["min", "mean", "max"], mode=mode, mode_kwargs=options)


AGGREGATIONS = [
    *(
        LayerCase(f"{name}Aggregation", AGGREGATION_INPUTS)
        for name in ("Sum", "Mean", "Max", "Min", "Mul", "Var", "Std", "Median")
    ),
    LayerCase("VariancePreservingAggregation", AGGREGATION_INPUTS),
    LayerCase("VarAggregation", AGGREGATION_INPUTS, semi_grad=True),
    LayerCase("StdAggregation", AGGREGATION_INPUTS, semi_grad=True),
    LayerCase("MedianAggregation", AGGREGATION_INPUTS, fill_value=2.0),
    LayerCase("QuantileAggregation", AGGREGATION_INPUTS, [0.25, 0.8], fill_value=-1.0),
    *(
        LayerCase("QuantileAggregation", AGGREGATION_INPUTS, 0.75, how)
        for how in ("lower", "higher", "nearest", "midpoint")
    ),
    LayerCase("SortAggregation", AGGREGATION_INPUTS, 3),
    LayerCase("SoftmaxAggregation", AGGREGATION_INPUTS, 0.5, learn=True, channels=4),
    LayerCase("SoftmaxAggregation", AGGREGATION_INPUTS),
    LayerCase("SoftmaxAggregation", AGGREGATION_INPUTS, 2.0, semi_grad=True),
    LayerCase("PowerMeanAggregation", AGGREGATION_INPUTS, 2.0, learn=True),
    LayerCase("PowerMeanAggregation", AGGREGATION_INPUTS),
    LayerCase("PowerMeanAggregation", AGGREGATION_INPUTS, 3.0, clamp_min=0.1, clamp_max=1.5),
    LayerCase("PowerMeanAggregation", AGGREGATION_INPUTS, learn=True, channels=4, clamp_min=0.5, clamp_max=1.5),
    LayerCase("AttentionalAggregation", AGGREGATION_INPUTS, build_mlp(4, 5, 1), build_mlp(4, 3)),
    LayerCase("AttentionalAggregation", AGGREGATION_INPUTS, pyg.MLP([4, 5, 4])),
    LayerCase("DeepSetsAggregation", AGGREGATION_INPUTS, build_mlp(4, 6, 5), build_mlp(5, 3)),
    LayerCase("DeepSetsAggregation", AGGREGATION_INPUTS, global_nn=pyg.MLP([4, 5, 3], norm=None)),
    LayerCase("Set2Set", AGGREGATION_INPUTS, 4, 3),
    LayerCase("Set2Set", AGGREGATION_INPUTS, 4, 2, num_layers=2, bias=False),
    LayerCase("EquilibriumAggregation", AGGREGATION_INPUTS, 4, 3, [5], grad_iter=2),
    LayerCase("EquilibriumAggregation", AGGREGATION_INPUTS, 4, 2, [5, 6], 3, lamb=0.5),
    LayerCase("SetTransformerAggregation", AGGREGATION_INPUTS, 4, 2, heads=2),
    LayerCase("SetTransformerAggregation", AGGREGATION_INPUTS, 4, 3, 2, 2, concat=False, layer_norm=True, dropout=0.5),
    LayerCase("SetTransformerAggregation", AGGREGATION_INPUTS, 4, num_encoder_blocks=0, num_decoder_blocks=0),
    LayerCase("GraphMultisetTransformer", AGGREGATION_INPUTS, 4, 3, heads=2),
    LayerCase("GraphMultisetTransformer", AGGREGATION_INPUTS, 4, 2, 2, layer_norm=True, dropout=0.5),
    LayerCase(
        "MultiAggregation", AGGREGATION_INPUTS, ["mul", "median", "softmax", "std"], [{}, {}, {"learn": True}, {}]
    ),
    make_multi_case("proj", in_channels=4, out_channels=5),
    make_multi_case("attn", in_channels=4, out_channels=6, num_heads=2),
    *(make_multi_case(mode) for mode in ("sum", "mean", "max", "min", "logsumexp", "std", "var")),
    LayerCase("DegreeScalerAggregation", AGGREGATION_INPUTS, ["mean", "max"], SCALERS, DEGREES),
    LayerCase("DegreeScalerAggregation", AGGREGATION_INPUTS, "softmax", "linear", DEGREES, True, {"learn": True}),
    LayerCase("LSTMAggregation", AGGREGATION_INPUTS, 4, 3),
    LayerCase("LSTMAggregation", AGGREGATION_INPUTS, 4, 3, num_layers=2, bias=False),
    LayerCase("GRUAggregation", AGGREGATION_INPUTS, 4, 3),
    LayerCase("GRUAggregation", AGGREGATION_INPUTS, 4, 3, num_layers=2),
    LayerCase("MLPAggregation", AGGREGATION_INPUTS, 4, 3, 4, num_layers=2, hidden_channels=5),
    LayerCase(
        "MLPAggregation",
        AGGREGATION_INPUTS,
        4,
        3,
        2,
        num_layers=3,
        hidden_channels=5,
        act="tanh",
        norm=None,
        plain_last=False,
    ),
]

NORMS = [
    LayerCase("BatchNorm", "x", 4),
    LayerCase("BatchNorm", "x", 4, 0.1, None, affine=False, allow_single_element=True),
    LayerCase("HeteroBatchNorm", TYPED_INPUTS, 4, 4),
    LayerCase("HeteroBatchNorm", TYPED_INPUTS, 4, 3, 0.5, 0.3, affine=False),
    LayerCase("InstanceNorm", BATCHED_INPUTS, 4),
    LayerCase("InstanceNorm", BATCHED_INPUTS, 4, 0.1, 0.3, affine=True, track_running_stats=True),
    LayerCase("InstanceNorm", "x", 4),
    LayerCase("LayerNorm", f"{BATCHED_INPUTS} batch_size", 4),
    LayerCase("LayerNorm", f"{BATCHED_INPUTS} batch_size=", 4, 0.1, mode="node"),
    LayerCase("LayerNorm", BATCHED_INPUTS, 4, 0.1, affine=False),
    LayerCase("HeteroLayerNorm", TYPED_INPUTS, 4, 3),
    LayerCase("HeteroLayerNorm", TYPED_INPUTS, 4, 3, 0.1, affine=False),
    LayerCase("GraphNorm", f"{BATCHED_INPUTS} batch_size=", 4),
    LayerCase("GraphNorm", "x", 4, 0.1),
    LayerCase("GraphSizeNorm", BATCHED_INPUTS),
    LayerCase("PairNorm", BATCHED_INPUTS),
    LayerCase("PairNorm", BATCHED_INPUTS, 2.0, scale_individually=True, eps=0.1),
    LayerCase("MeanSubtractionNorm", f"{BATCHED_INPUTS} dim_size="),
    LayerCase("MessageNorm", "x msg", learn_scale=True),
    LayerCase("MessageNorm", "x msg p="),
    LayerCase("DiffGroupNorm", "x", 4, 3, 0.5),
    LayerCase("DiffGroupNorm", "x", 4, 2, eps=0.1, momentum=0.3, affine=False),
]

CASES_BY_LIBRARY = {"std.aggr": AGGREGATIONS, "std.norm": NORMS}


class AggrNormInputs:
    """Random inputs for `case`, with segments of the lengths in `sizes`. `tensors` is keyed by PyG's argument names."""

    def __init__(self, case, sizes):
        self.case, row_count = case, sum(sizes)
        segments = torch.repeat_interleave(torch.tensor(sizes))
        available = {
            "x": torch.randn(row_count, 4),
            "msg": torch.randn(row_count, 4),
            "type_vec": torch.randint(3, [row_count]),
        }
        available |= {"index": segments, "batch": segments}
        self.scalars = {"dim_size": len(sizes), "batch_size": len(sizes), "p": 3.0}
        self.tensors = {name: available[name] for name in case.inputs if name in available}

    def call_layer(self, layer, tensors):
        """Calls `layer` on `tensors` and the scalar arguments of the case, and returns its output in a list."""
        arguments = self.scalars | tensors
        if isinstance(layer, pyg.Aggregation) and is_compared_per_segment(self.case):
            segments = [arguments["x"][arguments["index"] == i] for i in range(arguments["dim_size"])]
            outputs = [layer(x) if len(x) else None for x in segments]
            return [torch.cat([torch.zeros_like(outputs[0]) if y is None else y for y in outputs])]
        keyword_arguments = {name[:-1]: arguments[name[:-1]] for name in self.case.inputs if name.endswith("=")}
        return [layer(*(arguments[name] for name in self.case.inputs if not name.endswith("=")), **keyword_arguments)]
