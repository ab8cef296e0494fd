"""Builds and runs a spec on each back end, through the public API."""

import inspect
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import mpcompile
from mpcompile.backends.torch import generate_standalone_source

TORCH_BACKENDS = ("kernels", "torch", "standalone")
BACKENDS = (*TORCH_BACKENDS, "onnx")


def build_standalone_module(model):
    """Returns an instance of the standalone source of `model`, with the same weights and training mode."""
    program, namespace = model._blueprint.program, {}
    exec(generate_standalone_source(program, model._blueprint.enumerate_absent_input_variants({})), namespace)
    with torch.random.fork_rng():
        module = namespace[program.name]()
    if any(x.dtype == torch.float64 for x in model.state_dict().values()):
        module.double()
    module.load_state_dict(model.state_dict())
    return module.train(model.training)


class OnnxModel:
    """An ONNX export of `model` that runs in onnxruntime and takes the arguments of `model.forward`."""

    def __init__(self, model, **options):
        with tempfile.TemporaryDirectory() as directory:
            mpcompile.export_onnx(model, path := Path(directory) / "model.onnx", **options)
            session_options = onnxruntime.SessionOptions()
            session_options.intra_op_num_threads, session_options.log_severity_level = 2, 4
            self.session = onnxruntime.InferenceSession(path.read_bytes(), session_options, ["CPUExecutionProvider"])
        self.signature = inspect.signature(model.forward)

    def __call__(self, *args, **kwargs):
        arguments = {name: np.asarray(x) for name, x in self.signature.bind(*args, **kwargs).arguments.items()}
        if "batch" in self.signature.parameters and "batch" not in arguments:
            arguments["batch"] = np.zeros(arguments.get("num_nodes", len(next(iter(arguments.values())))), np.int64)
        arguments.setdefault("num_graphs", np.asarray(arguments.get("batch", 0)).max(initial=0) + 1)
        types = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": bool}
        feed = {x.name: np.array(arguments[x.name], types[x.type], order="C") for x in self.session.get_inputs()}
        outputs = [torch.from_numpy(y) for y in self.session.run(None, feed)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class Backend:
    """Loads and runs specs on the back end `name`, which is one of `BACKENDS`."""

    def __init__(self, name):
        self.name = name

    def load(self, source, **options):
        """Returns the `Spec` of `source`, which is either spec text or a `Path`."""
        load_spec = mpcompile.load if isinstance(source, Path) else mpcompile.loads
        return load_spec(source, backend="auto" if self.name == "kernels" else "torch", **options)

    def wrap(self, model, **onnx_options):
        """Returns the callable that runs `model`, built from a spec of `load`, on this back end."""
        if self.name == "onnx":
            return OnnxModel(model, **onnx_options)
        return build_standalone_module(model) if self.name == "standalone" else model

    def build(self, text, *args, training=False, weights=None, allow=(), inputs=(), **kwargs):
        """Returns a callable that runs the model `M` of `text` on this back end.

        If `text` does not declare `M`, it is used as the body of `M`. `args` and `kwargs` are the hyperparameters, and
        `inputs` names the optional inputs that an ONNX export keeps.
        """
        text = text if "model M" in text else f"model M {{\n{text}\n}}"
        with warnings.catch_warnings(action="ignore", category=mpcompile.SpecWarning):
            model = self.load(text, allow=allow).M(*args, **kwargs).train(training)
        if weights is not None:
            model.load_state_dict({key: torch.as_tensor(x) for key, x in weights.items()})
        return self.wrap(model, inputs=inputs)


def make_floats(*values):
    return torch.tensor(values, dtype=torch.float32)


def make_edge_index(*pairs):
    """Returns the `[2, edges]` int64 tensor of the `(source, destination)` tuples in `pairs`."""
    return torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2).t().contiguous()


def assert_values(actual, expected, tolerance=1e-4):
    """Asserts that the tensor `actual` is within the absolute `tolerance` of `expected`. NaN equals NaN."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.detach().double(), expected, atol=tolerance, rtol=0, equal_nan=True)
