# Aggregations that are made of others.

from std.aggr.basic import (
  SumAggregation, MeanAggregation, MaxAggregation, MinAggregation, MulAggregation, VarAggregation, StdAggregation,
  MedianAggregation, QuantileAggregation, SortAggregation, VariancePreservingAggregation, SoftmaxAggregation,
  PowerMeanAggregation,
)
from std.aggr.learned import AttentionalAggregation, DeepSetsAggregation, EquilibriumAggregation, Set2Set
from std.aggr.ordered import GRUAggregation, LSTMAggregation, MLPAggregation
from std.aggr.transformer import AmongRows, GraphMultisetTransformer, SetTransformerAggregation
from std.nn import options

# What PyG's `aggr` and `aggr_kwargs` stand for: a name, an aggregator, or a list of them.
fn aggregation(aggr, aggr_kwargs = none) {
  if is_list(aggr) {
    return MultiAggregation(aggr, **aggr_kwargs or [])
  }
  if aggr in ["multi", "degree_scaler"] {
    return (MultiAggregation if aggr == "multi" else DegreeScalerAggregation)(**aggr_kwargs or [])
  }
  return single(aggr, aggr_kwargs)
}

fn single(aggr, aggr_kwargs) {
  for name, kind in [
    ["sum", SumAggregation], ["add", SumAggregation], ["mean", MeanAggregation], ["max", MaxAggregation],
    ["min", MinAggregation], ["mul", MulAggregation], ["var", VarAggregation], ["std", StdAggregation],
    ["median", MedianAggregation], ["quantile", QuantileAggregation], ["sort", SortAggregation],
    ["variance_preserving", VariancePreservingAggregation], ["softmax", SoftmaxAggregation],
    ["powermean", PowerMeanAggregation], ["power_mean", PowerMeanAggregation],
    ["attentional", AttentionalAggregation], ["deep_sets", DeepSetsAggregation],
    ["equilibrium", EquilibriumAggregation], ["set2set", Set2Set], ["set_transformer", SetTransformerAggregation],
    ["graph_multiset_transformer", GraphMultisetTransformer], ["lstm", LSTMAggregation], ["gru", GRUAggregation],
    ["mlp", MLPAggregation],
  ] {
    if aggr == name {
      return kind(**aggr_kwargs or [])
    }
  }
  require not aggr_kwargs, "`aggr_kwargs` goes with the name of one of PyG's aggregations"
  return aggr
}

# Corso et al., "Principal Neighbourhood Aggregation for Graph Nets" (2020)
#   several aggregations, side by side ("cat"), through a linear map ("proj") or attention ("attn"), or reduced
aggregator MultiAggregation(aggrs, aggrs_kwargs = none, mode = "cat", mode_kwargs = none) {
  require is_list(aggrs) and len(aggrs) > 0, "`aggrs` must be a list of at least one aggregation"
  require aggrs_kwargs == none or len(aggrs_kwargs) == len(aggrs), "`aggrs_kwargs` needs one entry for each of `aggrs`"
  require mode in ["cat", "proj", "attn", "sum", "mean", "max", "min", "logsumexp", "std", "var"], "no such `mode`"
  require len(aggrs) > 1 or mode not in ["proj", "attn"], "this `mode` needs several aggregations"
  input x: any[...]
  param aggrs = [single(aggr, kwargs) for aggr, kwargs in zip(aggrs, aggrs_kwargs or [none] * len(aggrs))]

  let parts, n = [aggr(x) for aggr in aggrs], len(aggrs)
  if mode in ["proj", "attn"] {
    param combine = (Projected if mode == "proj" else Attended)(n, **mode_kwargs or []) as ""
    let y = combine(concat(parts))
  } else {
    let unused = options(mode_kwargs, [["in_channels", none], ["out_channels", none]])
    let y = parts[0] if n == 1 else concat(parts) if mode == "cat" else mode(stack(parts), axis = 0)
    # Between the aggregations, "var" and "std" are those of a sample.
    let y = y * (n / (n - 1)) ** (1 if mode == "var" else 0.5) if n > 1 and mode in ["var", "std"] else y
  }
  output out = even_if_empty(y)
}

fn widths(in_channels, n) = in_channels if is_list(in_channels) else [in_channels] * n

layer Projected(n, in_channels, out_channels, bias = true) {
  input x: any[..., sum(widths(in_channels, n))]
  param lin = Linear(shape(x)[-1], out_channels, bias)
  output y = lin(x)
}

layer Attended(n, in_channels, out_channels, num_heads = 1, dropout = 0.0) {
  let sizes = widths(in_channels, n)
  input x: any[sum(sizes)]
  param lins = [PygLinear(size, out_channels) for size in sizes] as "lin_heads.lins"
  param multihead_attn = AmongRows(out_channels, num_heads, dropout)
  output y = mean(multihead_attn(stack([lin(part) for lin, part in zip(lins, split(x, sizes))])), axis = 0)
}

# Corso et al., "Principal Neighbourhood Aggregation for Graph Nets" (2020)
#   aggr(x) * [1, S, 1 / S, L, 1 / L],  S = log(n + 1) / its mean,  L = n / its mean,  for a set of n elements
# The means come from `deg`, which counts the training set's nodes of each degree.
aggregator DegreeScalerAggregation(aggr, scaler, deg, train_norm = false, aggr_kwargs = none) {
  input x: any[...]
  param aggr = MultiAggregation(aggr, aggr_kwargs) if is_list(aggr) else single(aggr, aggr_kwargs)
  let mean_n, mean_log = dot(arange(len(deg)), deg) / sum(deg), dot(log(arange(len(deg)) + 1), deg) / sum(deg)
  if train_norm {
    @allow("unused-parameter")
    param avg_deg_lin: [1] = mean_n
    @allow("unused-parameter")
    param avg_deg_log: [1] = mean_log
  } else {
    buffer avg_deg_lin: [1] = mean_n
    buffer avg_deg_log: [1] = mean_log
  }

  let a, n, scaled = aggr(x), float(count(x)), []
  let names = ["identity", "amplification", "attenuation", "linear", "inverse_linear"]
  let factors = [
    1, log(n + 1) / avg_deg_log, avg_deg_log / log(maximum(n, 1) + 1), n / avg_deg_lin, avg_deg_lin / maximum(n, 1),
  ]
  for wanted in scaler if is_list(scaler) else [scaler] {
    require wanted in names, "the scalers are {names}"
    let scaled = scaled + [factor * a for name, factor in zip(names, factors) if name == wanted]
  }
  output out = even_if_empty(concat(scaled))
}
