"""After any sequence of edits, a compiled model matches its PyG reference or raises an error."""

import copy
import os
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import mpcompile
from tests.support.reference_models import EDGE_INDEX, X, build_model_and_reference

SEED_COUNT, EDIT_COUNT = int(os.environ.get("MPCOMPILE_EDIT_SEEDS", "12")), 8
LAYER_FACTORIES = [
    nn.Tanh,
    nn.GELU,
    nn.Identity,
    nn.PReLU,
    lambda: nn.LeakyReLU(0.3),
    lambda: nn.Linear(6, 6, bias=False),
    lambda: nn.LayerNorm(6),
    lambda: nn.BatchNorm1d(6, momentum=None),
    lambda: nn.Dropout(1.0),
    lambda: nn.Sequential(nn.Linear(6, 5), nn.SiLU(), nn.Linear(5, 6)),
]
HYPERPARAMETERS = {
    "p": [0.0, 1.0],  # Only these rates give the same mask as PyTorch's generator.
    "dropout": [0.0, 1.0],
    "momentum": [0.5, None],
    "eps": [1e-3, 0.1],
    "negative_slope": [0.05, 0.6],
    "add_self_loops": [True, False],
    "scale": [0.5, 2],
}


def select_module(model, rng, is_eligible=lambda module: True):
    modules = dict(model.named_modules())
    keys = [key for key in sorted(modules) if "aggr_module" not in key and "parametrizations" not in key]
    return modules[rng.choice([key for key in keys if is_eligible(modules[key])] or [""])]


def set_mode(model, rng):
    select_module(model, rng).train(rng.random() < 0.5)


def assign_hyperparameter(model, rng):
    name = rng.choice(list(HYPERPARAMETERS))
    module, value = select_module(model, rng, lambda m: name in vars(m)), rng.choice(HYPERPARAMETERS[name])
    if name in vars(module):
        setattr(module, name, value)


def replace_submodule(model, rng):
    layer = rng.choice(LAYER_FACTORIES)()
    container = rng.choice([model.norms, model.head])
    container[rng.randrange(len(container) - (container is model.head))] = layer


def resize_head(model, rng):
    model.head[-1] = nn.Linear(6, rng.randint(1, 4), bias=rng.random() < 0.5)


def insert_or_delete_layer(model, rng):
    if len(model.head) > 2 and rng.random() < 0.4:
        del model.head[rng.randrange(len(model.head) - 1)]
    else:
        model.head.insert(rng.randrange(len(model.head)), rng.choice(LAYER_FACTORIES)())


def reparametrize_weight(model, rng):
    module = select_module(model, rng, lambda m: "weight" in m._parameters and getattr(m.weight, "ndim", 0) == 2)
    methods = [nn.utils.spectral_norm, parametrizations.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.3)]
    if module is not model:
        rng.choice(methods)(module)


def freeze_submodule(model, rng):
    select_module(model, rng, lambda m: m is not model).requires_grad_(False)


def initialize_linear_layers(model, rng):
    value = rng.uniform(-1, 1)
    model.apply(lambda m: isinstance(m, nn.Linear) and m.bias is not None and nn.init.constant_(m.bias, value))


def apply_unsupported_edit(model, rng):
    if rng.random() < 0.5:
        model.head.insert(0, nn.Hardswish())
    else:
        model.conv.register_forward_hook(lambda module, args, y: y + 1)


EDITS = [set_mode, assign_hyperparameter, replace_submodule, insert_or_delete_layer] * 3
EDITS += [resize_head, reparametrize_weight, freeze_submodule, initialize_linear_layers] * 2 + [apply_unsupported_edit]


def run_step(model):
    x = X.double().requires_grad_()
    output = model.double()(x, EDGE_INDEX)
    trained = {key: p for key, p in model.named_parameters() if p.requires_grad} | {"x": x}
    loss = output.sin().sum() + 0 * x.sum()
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return output, dict(zip(trained, gradients, strict=True)), dict(model.named_buffers())


def copy_model(model, rng):
    """Returns `model` or a random copy. PyTorch cannot copy a computed weight, nor pickle a parametrized module."""
    if any(m._forward_pre_hooks or hasattr(m, "parametrizations") for m in model.modules()):
        return model
    return rng.choice([copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m, lambda m: m])(model)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_edits_give_equal_results_or_an_error(seed):
    torch.manual_seed(seed)
    rng, (model, reference) = random.Random(seed), build_model_and_reference()
    for _ in range(EDIT_COUNT):
        edit, edit_seed = rng.choice(EDITS), rng.randrange(2**31)
        for network in (model, reference):
            torch.manual_seed(edit_seed)
            edit(network, random.Random(edit_seed))
        if edit is apply_unsupported_edit:
            with pytest.raises((mpcompile.SpecError, RuntimeError), match=r"submodule `(head\.0|conv)`"):
                run_step(model)
            return
        model = copy_model(model, rng)
        torch.testing.assert_close(run_step(model), run_step(reference), atol=1e-6, rtol=1e-6)
