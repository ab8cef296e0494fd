"""Instantiates and calls the standalone PyTorch source of an IR program."""

import ast
import inspect

import torch

from mpcompile.backends.torch import generate_standalone_source


def instantiate_standalone(program):
    """Returns an instance of the standalone source of `program`, and asserts that the source imports only `torch`."""
    source, namespace = generate_standalone_source(program), {}
    imports = [ast.unparse(x) for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Import | ast.ImportFrom)]
    assert imports == ["import torch"]
    exec(source, namespace)
    return namespace[program.name]()


def call_standalone(module, feed):
    """Loads the parameters of `feed` into `module`, and returns its outputs on the inputs of `feed`."""
    arrays = {**feed.inputs, "edge_index": feed.edges["edges"], "batch": feed.get_batch("node")}
    arguments = {name: torch.tensor(x) for name, x in arrays.items()}
    arguments |= {"num_graphs": feed.num_graphs, "num_nodes": feed.num_nodes["node"]}
    module.load_state_dict({key: torch.tensor(x) for key, x in feed.parameters.items()})
    return module(**{name: arguments[name] for name in inspect.signature(module.forward).parameters})
