"""Write a model as standalone PyTorch source, as an ONNX file, or as IR in JSON.

Only ONNX files hold weights. They are run in onnxruntime and compared with PyTorch before they are written.

examples:
  mpcompile compile gcn.mp --to torch -o gcn.py --set features=1433 --set classes=7
  mpcompile compile gcn.mp --to onnx -o gcn.onnx --set features=1433 --set classes=7 --weights gcn.safetensors
"""

import argparse
from contextlib import nullcontext
from typing import TYPE_CHECKING

from mpcompile.tools.errors import UsageError, attribute_errors_to
from mpcompile.tools.options import add_model_options, add_shape_option, add_weight_options, check_output_is_not_input
from mpcompile.utils.atomic_write import write_atomically

if TYPE_CHECKING:
    from mpcompile.ir import Program
    from mpcompile.runtime.graph import Graph
    from mpcompile.transforms.pass_manager import Observer, Pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--to", required=True, choices=("torch", "onnx", "ir"), help="what to write")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="replaced only once it is complete")
    add_model_options(parser)
    add_shape_option(parser)
    add_weight_options(parser)
    parser.add_argument("--target", choices=("cpu", "gpu"), default="cpu", help="what ONNX is tuned for (default: cpu)")
    inputs = parser.add_mutually_exclusive_group()
    help = "keep this optional input in the ONNX file; may be repeated (default: those that a parameter needs)"
    inputs.add_argument("--input", action="append", metavar="NAME", help=help)
    help = "give every optional input its default in the ONNX file"
    inputs.add_argument("--no-optional-inputs", action="store_const", const=[], dest="input", help=help)
    help = "store the spec's text in the ONNX file's metadata (default: only its hash)"
    parser.add_argument("--include-source", action="store_true", help=help)
    help = "build this graph into the ONNX file: an .npz or .json file with edge_index, and num_nodes or x"
    parser.add_argument("--graph", metavar="FILE", help=help)
    parser.add_argument("--float16", action="store_true", help="with --target gpu: half-precision weights and products")
    parser.add_argument("--dump-passes", action="store_true", help="print the IR after each compiler pass")


def _make_pass_printer() -> "Observer":
    """Returns an observer that prints the input of each pipeline, and the result of each pass that changes the IR."""
    from mpcompile.ir.printer import format_program

    printed_roots = None

    def print_pass(completed: "Pass", before: "Program", after: "Program") -> None:
        nonlocal printed_roots
        if before.roots != printed_roots:
            print(f"== input\n{format_program(before)}")
        printed_roots = after.roots
        result = ": unchanged" if after.roots == before.roots else f"\n{format_program(after)}"
        print(f"== after {completed.name} ({completed.stage.name}){result}")

    return print_pass


def _read_fixed_graph(path: str) -> "Graph":
    """Returns the graph that `--graph` embeds in an ONNX file, read from the .npz or .json file at `path`."""
    from mpcompile.runtime.graph import Graph
    from mpcompile.tools.graph_files import convert_to_array, read_graph

    content = read_graph(path)
    with attribute_errors_to(path):
        empty_shapes = {"edge_index": (2, 0), "x": (0,), "batch": (0,), "num_nodes": (), "num_graphs": ()}
        arrays = {
            name: convert_to_array(content[name], name, empty_shapes[name], prefer_integers=True)
            for name in empty_shapes
            if content.get(name) is not None
        }
        sizes = [arrays[name].shape[0] for name in ("x", "batch") if name in arrays and arrays[name].ndim]
        counts = {name: arrays[name].tolist() for name in ("num_nodes", "num_graphs") if name in arrays}
        if "edge_index" not in arrays or not (sizes or "num_nodes" in counts):
            raise ValueError("a graph needs `edge_index`, and one of `num_nodes`, `x` and `batch`")
        node_count = counts["num_nodes"] if "num_nodes" in counts else sizes[0]
        return Graph(arrays["edge_index"], node_count, arrays.get("batch"), counts.get("num_graphs"))


def run_command(options: argparse.Namespace) -> int:
    from mpcompile.backends.torch import generate_standalone_source
    from mpcompile.export.onnx import export_onnx
    from mpcompile.ir.serial import to_json
    from mpcompile.tools.model_loading import build_model
    from mpcompile.transforms.pass_manager import observe_passes

    if options.weights and options.to != "onnx":
        raise UsageError(f"--to {options.to} writes no weights, so --weights would be ignored")
    if options.graph and options.to != "onnx":
        raise UsageError("--graph is for --to onnx")
    if options.include_source and options.to != "onnx":
        raise UsageError("--include-source is for --to onnx")
    if options.float16 and (options.to, options.target) != ("onnx", "gpu"):
        raise UsageError("--float16 is for --to onnx --target gpu")
    if options.dump_passes and options.to == "ir":
        raise UsageError("--to ir runs no passes, so --dump-passes would print nothing")
    check_output_is_not_input(options)
    model, shapes = build_model(options, "torch", needs_weights=options.to == "onnx"), dict(options.shape)
    graph = _read_fixed_graph(options.graph) if options.graph else None
    with (
        attribute_errors_to(options.spec),
        observe_passes(_make_pass_printer()) if options.dump_passes else nullcontext(),
    ):
        if options.to == "onnx":
            export_onnx(
                model,
                options.output,
                options.target,
                inputs=options.input,
                shapes=shapes,
                graph=graph,
                float16=options.float16,
                include_source=options.include_source,
            )
        else:
            program = model._blueprint.specialize_for_export((), shapes)
            if options.to == "torch":
                text = generate_standalone_source(program, model._blueprint.enumerate_absent_input_variants(shapes))
            else:
                text = to_json(program)
            write_atomically(options.output, text.encode())
    return 0
