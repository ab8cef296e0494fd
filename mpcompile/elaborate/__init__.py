"""Elaborates a syntax tree and hyperparameters into IR: resolves imports, checks domains and shapes, unrolls loops."""

from mpcompile.elaborate.instances import Instance, find_open_inputs, instantiate
from mpcompile.elaborate.modules import load_module, read_module
from mpcompile.elaborate.sources import Loader, Source, read_imported_source, read_source
from mpcompile.elaborate.static_values import Declaration, Hyperparameter, Module

__all__ = [
    "Declaration",
    "Hyperparameter",
    "Instance",
    "Loader",
    "Module",
    "Source",
    "find_open_inputs",
    "instantiate",
    "load_module",
    "read_imported_source",
    "read_module",
    "read_source",
]
