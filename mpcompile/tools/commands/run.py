"""Run a model on a graph, in evaluation mode, and print its outputs as JSON.

GRAPH holds the model's inputs by name, with `edge_index` and, for several graphs, `batch`.

examples:
  mpcompile run sum.mp graph.json
  mpcompile run gcn.mp cora.npz --set features=1433 --set classes=7 --weights gcn.safetensors -o logits.npz
"""

import argparse
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpcompile.diagnostics import find_closest_name
from mpcompile.runtime.signature import Signature
from mpcompile.tools.errors import UsageError, attribute_errors_to
from mpcompile.tools.graph_files import OUTPUT_SUFFIXES, convert_to_array, encode_outputs, read_graph
from mpcompile.tools.options import add_model_options, add_weight_options, check_output_is_not_input
from mpcompile.utils.atomic_write import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("graph", metavar="GRAPH", help="an .npz or .json file keyed by input name")
    add_weight_options(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="write the outputs to this .npz, .npy or .json file")
    help = "auto for generated kernels (the default), or torch for stock operators"
    parser.add_argument("--backend", choices=("auto", "torch"), default="auto", help=help)


def _convert_inputs(content: dict[str, Any], signature: Signature) -> dict[str, Any]:
    """Returns the graph file's `content` with its numeric entries converted to arrays.

    A non-numeric entry raises `ValueError` only if it is an input in `signature`.
    """
    empty_shapes = {x.name: (0, *x.value.shape) for x in signature.arguments}
    empty_shapes |= {name: (2, 0) for x in signature.get_arguments("edges") for name in (x.name, f"{x.name}_index")}
    float_inputs = {x.name for x in signature.get_arguments("input") if x.value.dtype == "float"}
    arrays = dict(content)
    for name, x in content.items():
        with suppress(*[ValueError] * (name not in empty_shapes)):
            arrays[name] = (
                None
                if x is None
                else convert_to_array(x, name, empty_shapes.get(name, (0,)), name in empty_shapes.keys() - float_inputs)
            )
    return arrays


def _warn_of_misspellings(file: str, content: dict[str, Any], input_names: list[str]) -> None:
    """Warns of each unused key of `content` that resembles an absent input in `input_names`.

    A misspelt optional input would otherwise take its default silently.
    """
    unused_keys = [key for key in content if key not in input_names and key.removesuffix("_index") not in input_names]
    for name in input_names:
        if name not in content and (key := find_closest_name(name, unused_keys, cutoff=0.8)):
            warnings.warn(f"{file}: `{key}` is ignored; did you mean `{name}`?", stacklevel=1)


def run_command(options: argparse.Namespace) -> int:
    import torch

    from mpcompile.tools.model_loading import build_model

    check_output_is_not_input(options)
    suffix = Path(options.output or "").suffix.lower()
    if suffix not in OUTPUT_SUFFIXES:
        raise UsageError(f"-o {options.output}: the output file is .npz, .npy or .json, not {suffix}")
    model, content = build_model(options, options.backend), read_graph(options.graph)
    signature = model._blueprint.binder.signature
    with attribute_errors_to(options.graph), torch.no_grad():
        results = model(_convert_inputs(content, signature))
    _warn_of_misspellings(options.graph, content, [x.name for x in signature.arguments])
    names = [port.name for port in model._blueprint.program.outputs]
    outputs = {name: y.numpy() for name, y in zip(names, results if len(names) != 1 else [results], strict=True)}
    if suffix == ".npy" and len(outputs) != 1:
        raise UsageError(f"-o {options.output}: an .npy file holds one array; use .npz for {', '.join(outputs)}")
    if options.output:
        write_atomically(options.output, encode_outputs(outputs, suffix))
    else:
        sys.stdout.write(encode_outputs(outputs, ".json").decode())
    return 0
