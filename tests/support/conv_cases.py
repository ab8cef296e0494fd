"""Test cases for `std.conv`.

A case consists of a layer name, its inputs in the order of PyG's `forward`, and its constructor arguments. An input is
`name`, or `name:shape` to override its default shape. `-` is None, and `name=` is passed by keyword. `x_dst` makes `x`
a pair on a bipartite graph, and `size` passes that graph's size. The first case of each layer runs on the generated
kernels.
"""

from copy import deepcopy
from itertools import pairwise

import torch
import torch_geometric.nn as pyg
from torch import nn

from tests.support import conv_formulas


class LayerCase:
    """A layer name, the space-separated `inputs` of its `forward`, and its constructor arguments."""

    def __init__(self, name, inputs, /, *args, **kwargs):
        self.name, self.inputs, self.args, self.kwargs = name, inputs.split(), args, kwargs

    @property
    def has_formula(self):
        return hasattr(conv_formulas, self.name)

    def build(self, library=None):
        """Returns the layer from the loaded `library`, or by default the reference: PyG's or a dense formula."""

        def build_argument(x):
            return x.build(library) if isinstance(x, LayerCase) else deepcopy(x)

        layer_class = getattr(library or (conv_formulas if self.has_formula else pyg), self.name)
        return layer_class(
            *map(build_argument, self.args), **{name: build_argument(x) for name, x in self.kwargs.items()}
        )


def build_mlp(*sizes):
    """Returns an `nn.Sequential` of linear layers with the widths in `sizes` and a ReLU between each two."""
    modules = [module for pair in pairwise(sizes) for module in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*modules[:-1])


PLAIN, WEIGHTED, WITH_EDGE_ATTR = "x edge_index", "x edge_index edge_weight", "x edge_index edge_attr"
TYPED, BIPARTITE, NO_LOOPS = "x edge_index edge_type", "x x_dst:6 edge_index", {"add_self_loops": False}
DEGREES, SCALERS = torch.tensor([1, 4, 3, 2]), ["identity", "amplification", "attenuation", "linear", "inverse_linear"]
BATCH_NORM_MLP = nn.Sequential(
    nn.Linear(4, 6), nn.BatchNorm1d(6), nn.LeakyReLU(0.1), nn.Linear(6, 6), nn.ELU(), nn.Linear(6, 6)
)
RELATIONS = [("user", "buys", "item"), ("item", "likes", "item"), ("item", "suits", "user"), ("shop", "has", "item")]
METADATA = (["user", "item", "shop"], RELATIONS)
GINE, MULTIPLICATIVE = (
    LayerCase("GINEConv", "", build_mlp(4, 4), edge_dim=3),
    {"attention_mode": "multiplicative-self-attention"},
)

CASES = [
    LayerCase("GCNConv", PLAIN, 4, 5),
    LayerCase("GCNConv", WEIGHTED, 4, 5, improved=True, cached=True),
    LayerCase("GCNConv", WEIGHTED, 4, 5, bias=False, **NO_LOOPS),
    LayerCase("GCNConv", WEIGHTED, 4, 5, normalize=False, aggr="max"),
    LayerCase("SAGEConv", PLAIN, 4, 5),
    LayerCase("SAGEConv", BIPARTITE, (4, 6), 5, "max", normalize=True, project=True),
    LayerCase("SAGEConv", PLAIN, 4, 5, ["mean", "min", "var"], root_weight=False, bias=False),
    LayerCase("SAGEConv", "x edge_index size", 4, 5, "softmax"),
    LayerCase("GATConv", PLAIN, 4, 5, heads=2),
    LayerCase("GATConv", WITH_EDGE_ATTR, 4, 5, 3, concat=False, negative_slope=0.1, edge_dim=3, residual=True),
    LayerCase("GATConv", WITH_EDGE_ATTR, (4, 4), 5, edge_dim=3, fill_value=0.5, bias=False, dropout=0.5),
    LayerCase("GATConv", f"{BIPARTITE} edge_attr", (4, 6), 5, 2, edge_dim=3, residual=True, **NO_LOOPS),
    LayerCase("GATConv", "x edge_index - size", 4, 5, 2, edge_dim=3, **NO_LOOPS),
    LayerCase("GATv2Conv", PLAIN, 4, 5, heads=2),
    LayerCase("GATv2Conv", WITH_EDGE_ATTR, 4, 5, 2, concat=False, edge_dim=3, fill_value="max", share_weights=True),
    LayerCase("GATv2Conv", f"{BIPARTITE} edge_attr", (4, 6), 5, 2, edge_dim=3, residual=True, bias=False, **NO_LOOPS),
    LayerCase("GINConv", PLAIN, build_mlp(4, 6, 5)),
    LayerCase("GINConv", "x x_dst edge_index", BATCH_NORM_MLP, eps=0.3, train_eps=True),
    LayerCase("GINConv", "x edge_index size", pyg.MLP([4, 6, 6, 5]), aggr="mean"),
    LayerCase("GINConv", PLAIN, pyg.MLP([4, 6, 5], act="prelu", act_first=True, norm=None, plain_last=False)),
    LayerCase("GINEConv", WITH_EDGE_ATTR, build_mlp(4, 6, 5), edge_dim=3),
    LayerCase("GINEConv", "x x_dst edge_index edge_attr:4", build_mlp(4, 5), eps=0.2, train_eps=True),
    LayerCase("GraphConv", WEIGHTED, 4, 5),
    LayerCase("GraphConv", BIPARTITE, (4, 6), 5, aggr="mean", bias=False),
    LayerCase("TransformerConv", PLAIN, 4, 5, heads=2),
    LayerCase("TransformerConv", f"{BIPARTITE} edge_attr", (4, 6), 5, 2, concat=False, beta=True, edge_dim=3),
    LayerCase("TransformerConv", WITH_EDGE_ATTR, 4, 5, 2, beta=True, edge_dim=3, bias=False, root_weight=False),
    LayerCase("EdgeConv", PLAIN, build_mlp(8, 6, 5)),
    LayerCase("EdgeConv", "x x_dst edge_index", pyg.MLP([8, 6, 5]), aggr="add"),
    LayerCase("NNConv", WITH_EDGE_ATTR, 4, 5, build_mlp(3, 6, 20)),
    LayerCase("NNConv", f"{BIPARTITE} edge_attr", (4, 6), 5, build_mlp(3, 20), aggr="mean", bias=False),
    LayerCase("NNConv", WITH_EDGE_ATTR, 4, 5, build_mlp(3, 20), aggr="max", root_weight=False),
    LayerCase("PNAConv", PLAIN, 4, 6, ["mean", "min", "max", "var"], SCALERS[:3], DEGREES),
    LayerCase(
        "PNAConv", WITH_EDGE_ATTR, 4, 6, ["sum", "max"], SCALERS, DEGREES, 3, 2, 2, 2, True, "elu", {"alpha": 0.5}, True
    ),
    LayerCase("PNAConv", PLAIN, 4, 6, ["mean"], ["linear"], DEGREES, towers=2, post_layers=3, act="tanh"),
    LayerCase("RGCNConv", TYPED, 4, 5, 3),
    LayerCase("RGCNConv", f"{BIPARTITE} edge_type", (4, 6), 5, 3, num_bases=2, aggr="add", bias=False),
    LayerCase("RGCNConv", TYPED, 4, 6, 3, num_blocks=2, root_weight=False),
    LayerCase("RGCNConv", TYPED, 4, 5, 3, aggr="max"),
    LayerCase("GatedGraphConv", PLAIN, 6, 2),
    LayerCase("GatedGraphConv", WEIGHTED, 4, 2, aggr="mean", bias=False),
    LayerCase("ChebConv", PLAIN, 4, 5, 3),
    LayerCase("ChebConv", f"{WEIGHTED} batch lambda_max", 4, 5, 4, normalization="rw", bias=False),
    LayerCase("ChebConv", WEIGHTED, 4, 5, 3, normalization=None),
    LayerCase("ChebConv", PLAIN, 4, 5, 1),
    LayerCase("APPNP", PLAIN, 3, 0.1),
    LayerCase("APPNP", WEIGHTED, 2, 0.2, dropout=0.5, **NO_LOOPS),
    LayerCase("APPNP", WEIGHTED, 2, 0.2, normalize=False),
    LayerCase("GPSConv", "x edge_index batch edge_attr=", 4, GINE, heads=2),
    LayerCase("GPSConv", "x edge_index batch", 4, None, act="gelu", norm="layer_norm", attn_kwargs={"bias": False}),
    LayerCase("GPSConv", "x edge_index batch", 4, LayerCase("GCNConv", "", 4, 4), 2, 0.5, norm_kwargs={"eps": 0.1}),
    LayerCase("GPSConv", PLAIN, 4, LayerCase("SAGEConv", "", 4, 4), 2, norm=None, attn_type="performer"),
    LayerCase("AGNNConv", PLAIN),
    LayerCase("AGNNConv", PLAIN, requires_grad=False, **NO_LOOPS),
    LayerCase("AntiSymmetricConv", PLAIN, 4, num_iters=2),
    LayerCase("AntiSymmetricConv", WITH_EDGE_ATTR, 4, GINE, 2, 0.3, 0.2, "relu", bias=False),
    LayerCase("ARMAConv", WEIGHTED, 4, 5, num_stacks=2, num_layers=3),
    LayerCase("ARMAConv", PLAIN, 4, 5, 2, 2, shared_weights=True, act=None, bias=False),
    LayerCase("ARMAConv", PLAIN, 4, 5),
    LayerCase("CGConv", WITH_EDGE_ATTR, 4, dim=3),
    LayerCase("CGConv", BIPARTITE, (4, 6), aggr="mean", batch_norm=True),
    LayerCase("ClusterGCNConv", PLAIN, 4, 5, diag_lambda=0.5),
    LayerCase("DirGNNConv", PLAIN, LayerCase("GCNConv", "", 4, 5), alpha=0.3),
    LayerCase("DirGNNConv", PLAIN, LayerCase("SAGEConv", "", 4, 5), root_weight=False),
    LayerCase("DNAConv", "x:3,4 edge_index edge_weight", 4, heads=2, groups=2),
    LayerCase("DNAConv", "x:1,4 edge_index", 4, bias=False, **NO_LOOPS),
    LayerCase("DynamicEdgeConv", "x batch", build_mlp(8, 6, 5), 3),
    LayerCase("DynamicEdgeConv", "x batch", build_mlp(8, 5), 1),
    LayerCase("EGConv", PLAIN, 4, 6, ["symnorm", "max", "var"], num_heads=2, num_bases=3),
    LayerCase("EGConv", PLAIN, 4, 8, ["mean", "sum"], **NO_LOOPS),
    LayerCase("FAConv", "x x_0 edge_index", 4),
    LayerCase("FAConv", "x x_0 edge_index edge_weight", 4, eps=0.0, normalize=False),
    LayerCase("FeaStConv", PLAIN, 4, 5, heads=3),
    LayerCase("FeaStConv", "x x_dst edge_index", 4, 5, heads=2, **NO_LOOPS),
    LayerCase("FiLMConv", TYPED, 4, 5, num_relations=3),
    LayerCase("FiLMConv", BIPARTITE, (4, 6), 5, nn=build_mlp(6, 7, 10), act=nn.Tanh(), aggr="add"),
    LayerCase("GCN2Conv", "x x_0 edge_index edge_weight", 4, 0.1, theta=0.5, layer=2),
    LayerCase("GCN2Conv", "x x_0 edge_index", 4, 0.2, shared_weights=False),
    LayerCase("GENConv", WITH_EDGE_ATTR, 4, 5, learn_t=True, msg_norm=True, learn_msg_scale=True, edge_dim=3),
    LayerCase("GENConv", BIPARTITE, (4, 6), 5, "power", p=2.0, learn_p=True, norm="layer", num_layers=3, bias=True),
    LayerCase("GENConv", PLAIN, 4, 4, "softmax_sg", t=0.5, norm="instance"),
    LayerCase("GENConv", PLAIN, 4, 4, ["mean", "max"], norm=None, expansion=1),
    LayerCase("GeneralConv", WITH_EDGE_ATTR, 4, 5, 3, heads=2, attention=True),
    LayerCase("GeneralConv", PLAIN, 4, 4, directed_msg=False, attention=True, attention_type="dot_product"),
    LayerCase("GeneralConv", BIPARTITE, (4, 6), 5, aggr="max", l2_normalize=True),
    LayerCase("GMMConv", WITH_EDGE_ATTR, 4, 5, 3, 2),
    LayerCase("GMMConv", f"{BIPARTITE} edge_attr", (4, 6), 5, 3, 2, separate_gaussians=True, aggr="add"),
    LayerCase("GravNetConv", "x batch", 4, 5, 2, 3, 3),
    LayerCase("HANConv", "x_dict edge_index_dict", 4, 6, METADATA, heads=2),
    LayerCase("HEATConv", "x edge_index node_type edge_type edge_attr", 4, 5, 3, 3, 2, 3, 6, heads=2),
    LayerCase("HEATConv", "x edge_index node_type edge_type edge_attr", 4, 5, 3, 3, 2, 3, 6, 2, False, bias=False),
    LayerCase("HGTConv", "x_dict edge_index_dict", 4, 4, METADATA, heads=2),
    LayerCase("HGTConv", "x_dict edge_index_dict", {"user": 4, "item": 4, "shop": 4}, 6, METADATA, heads=3),
    LayerCase("HypergraphConv", "x hyperedge_index", 4, 5),
    LayerCase("HypergraphConv", "x hyperedge_index hyperedge_weight hyperedge_attr", 4, 5, True, heads=2),
    LayerCase("HypergraphConv", "x hyperedge_index - hyperedge_attr", 4, 5, True, "edge", heads=2, concat=False),
    LayerCase("LEConv", WEIGHTED, 4, 5),
    LayerCase("LEConv", BIPARTITE, (4, 6), 5, bias=False),
    LayerCase("LGConv", WEIGHTED),
    LayerCase("MFConv", PLAIN, 4, 5, max_degree=3),
    LayerCase("MFConv", BIPARTITE, (4, 6), 5, max_degree=2),
    LayerCase("MixHopConv", PLAIN, 4, 5),
    LayerCase("MixHopConv", WEIGHTED, 4, 5, [3, 1], **NO_LOOPS),
    LayerCase("PANConv", PLAIN, 4, 5, 2),
    LayerCase("PDNConv", WITH_EDGE_ATTR, 4, 5, 3, 6),
    LayerCase("PointGNNConv", "x pos edge_index", build_mlp(4, 3), build_mlp(7, 6), build_mlp(6, 4)),
    LayerCase("PointNetConv", "x pos edge_index", build_mlp(7, 6, 6), build_mlp(6, 5)),
    LayerCase("PointNetConv", "- pos pos_dst edge_index", build_mlp(3, 6), **NO_LOOPS),
    LayerCase("PointNetConv", "x pos:2 edge_index", aggr="mean"),
    LayerCase("PointTransformerConv", "x pos edge_index", 4, 5),
    LayerCase(
        "PointTransformerConv",
        "x x_dst:6 pos pos_dst edge_index",
        (4, 6),
        5,
        build_mlp(3, 5),
        build_mlp(5, 6, 5),
        **NO_LOOPS,
    ),
    LayerCase("PPFConv", "x pos normal edge_index", build_mlp(8, 6), build_mlp(6, 5)),
    LayerCase("PPFConv", "- pos pos_dst normal normal_dst edge_index", build_mlp(4, 6), **NO_LOOPS),
    LayerCase("ResGatedGraphConv", PLAIN, 4, 5),
    LayerCase("ResGatedGraphConv", f"{BIPARTITE} edge_attr", (4, 6), 5, nn.Tanh(), edge_dim=3, root_weight=False),
    LayerCase("RGATConv", f"{TYPED} edge_attr", 4, 5, 3, heads=2, edge_dim=3),
    LayerCase(
        "RGATConv", TYPED, 4, 5, 3, 2, mod="scaled", attention_mechanism="within-relation", heads=2, concat=False
    ),
    LayerCase(
        "RGATConv", f"{TYPED} edge_attr", 4, 3, 3, None, 2, "additive", heads=2, dim=2, edge_dim=3, **MULTIPLICATIVE
    ),
    LayerCase("RGATConv", TYPED, 4, 5, 3, mod="f-scaled", dim=2, concat=False, **MULTIPLICATIVE),
    LayerCase("RGATConv", TYPED, 4, 5, 3, mod="f-additive"),
    LayerCase("SGConv", WEIGHTED, 4, 5, K=2),
    LayerCase("SignedConv", "x pos_edge_index neg_edge_index", 2, 5, False),
    LayerCase("SignedConv", "x x_dst pos_edge_index neg_edge_index", 4, 5, True),
    LayerCase("SimpleConv", WEIGHTED),
    LayerCase("SimpleConv", "x x_dst edge_index", ["mean", "max"], "cat"),
    LayerCase("SimpleConv", PLAIN, "max", "self_loop"),
    LayerCase("SplineConv", "x edge_index edge_attr:2", 4, 5, 2, [3, 4]),
    LayerCase("SplineConv", f"{BIPARTITE} edge_attr:2", (4, 6), 5, 2, 5, [True, False], degree=2),
    LayerCase("SplineConv", "x edge_index edge_attr:1", 4, 5, 1, 6, degree=3),
    LayerCase("SSGConv", WEIGHTED, 4, 5, 0.2, K=3),
    LayerCase("TAGConv", WEIGHTED, 4, 5),
    LayerCase("WLConvContinuous", WEIGHTED),
    LayerCase("WLConvContinuous", "x x_dst edge_index"),
]
FIRST_CASES = {case.name: case for case in reversed(CASES)}
