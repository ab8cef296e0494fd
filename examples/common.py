"""Provides the options, data loading and ONNX export that the training scripts share."""

import argparse
from importlib.resources import files
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch_geometric.data import Data

import mpcompile


def build_parser(description, epochs, data=True, export=True):
    """Returns a parser of the shared options. `data` adds the data file argument, and `export` adds `--onnx`."""
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("npz", nargs="?", help="the data as an .npz file (default: download it through PyG)")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=("auto", "torch"), default="auto")
    if export:
        parser.add_argument("--onnx", type=Path, metavar="FILE", help="export the trained model to this file")
    return parser


def load_spec(name, options):
    """Seeds torch and returns the library's model spec `name`, loaded for `options.backend`."""
    torch.manual_seed(options.seed)
    return mpcompile.load(files("mpcompile.specs") / "models" / f"{name}.mp", backend=options.backend)


def read_npz(path):
    with np.load(path) as file:
        return Data(**{key: torch.from_numpy(x) for key, x in file.items() if x.dtype.kind in "fiub"})


def read_molecules(path, limit=None):
    """Returns the first `limit` graphs (default: all) of a file with their disjoint union, sorted by source node."""
    union = read_npz(path)
    ptr = union.ptr[: limit and limit + 1]
    nodes, edges = pairwise(ptr.tolist()), pairwise(torch.searchsorted(union.edge_index[0], ptr).tolist())
    return [
        Data(union.x[a:b], union.edge_index[:, c:d] - a, union.edge_attr[c:d], union.y[i : i + 1])
        for i, ((a, b), (c, d)) in enumerate(zip(nodes, edges, strict=True))
    ]


def split_dataset(graphs, held_out_fraction=0.1):
    """Shuffles `graphs` and returns the training set and the held-out set."""
    shuffled = [graphs[i] for i in torch.randperm(len(graphs)).tolist()]
    held_out_count = int(len(graphs) * held_out_fraction)
    return shuffled[held_out_count:], shuffled[:held_out_count]


def export_and_verify(model, data, path):
    """Exports `model` to `path`, if there is one, and checks onnxruntime's output against PyTorch's on `data`."""
    if path is None:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    mpcompile.export_onnx(model, path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [actual] = session.run(None, {x.name: np.asarray(getattr(data, x.name)) for x in session.get_inputs()})
    expected = model.eval()(data).detach().numpy()
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
    print(f"wrote {path}; onnxruntime agrees with PyTorch to within {np.abs(actual - expected).max():.1e}")
