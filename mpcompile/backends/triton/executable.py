"""Selects the device and the matmul options for each call of a program."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from mpcompile.backends.fused import compile_for_target, list_leaves
from mpcompile.backends.triton import driver, heuristics, target
from mpcompile.backends.triton.calibration import is_cublas_faster
from mpcompile.backends.triton.legalize import ProductOptions
from mpcompile.backends.triton.precision import select_precision
from mpcompile.ir import Program
from mpcompile.ir.domain import get_lineage
from mpcompile.runtime.input_conversion import get_default_compute_type
from mpcompile.runtime.structure import Executable, GpuExecutable, GraphStructure


class CudaExecutable(GpuExecutable):
    """Runs a program on Triton kernels, which are compiled once for each set of `ProductOptions`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._first_float = next((i for i, x in enumerate(list_leaves(program)) if x.dtype == "float"), None)
        products = [x for x in program.instructions if x.op == "contract" and x.domain and not x.args[1].domain]
        self._has_wide_products = any(x.args[1].row_numel > heuristics.MAX_NARROW_WEIGHTS for x in products)
        on_edges = [x for x in products if not x.row_domain.info.is_low_cardinality]
        self._edge_product_width = sum(x.row_numel + x.args[0].row_numel for x in on_edges)
        self._edge_sets = {get_lineage(x.row_domain)[-1].info for x in on_edges}
        self._get_executable = functools.cache(self._compile_for_products)
        self._is_cublas_faster = functools.cache(self._calibrate_cublas)

    def _compile_for_products(self, products: ProductOptions) -> tuple[target.GpuTarget, Executable]:
        gpu = target.GpuTarget(products)
        return gpu, compile_for_target(self._program, gpu)

    def _calibrate_cublas(self, products: ProductOptions, dtype: torch.dtype, *cache_key: object) -> bool:
        """Returns whether cuBLAS is faster for `products` and `dtype`. `cache_key` only separates cached results."""
        return is_cublas_faster(products.precision, dtype, target.GpuTarget(products))

    def _estimate_edge_count(self, structure: GraphStructure) -> int:
        """Returns the estimated size of the largest edge set with matmuls, before any derived set has been built."""
        node_count = sum(structure.num_nodes.values())
        counts = [index.shape[1] for index in structure.edges.values()]
        counts += [node_count * heuristics.ESTIMATED_NEIGHBORS for x in self._edge_sets if x.is_neighbor_search]
        counts += [node_count**2 // max(structure.num_graphs, 1) for x in self._edge_sets if x.is_complete]
        return max([0, *counts])

    def _select_products(
        self, structure: GraphStructure, dtype: torch.dtype, autocast_type: torch.dtype | None, device_index: int
    ) -> ProductOptions:
        """Returns the matmul precision, and whether to fuse edge matmuls and to use cuBLAS, for `structure`."""
        edge_bytes = self._estimate_edge_count(structure) * self._edge_product_width * dtype.itemsize
        max_bytes = driver.cuda.get_total_memory(device_index) * heuristics.MAX_EDGE_PRODUCT_SHARE
        products = ProductOptions(select_precision(dtype, autocast_type), fuse_on_edges=edge_bytes > max_bytes)
        if self._has_wide_products and not heuristics.SMALL_GRAPH.contains_graph(structure):
            is_deterministic = torch.are_deterministic_algorithms_enabled()
            return products._replace(use_cublas=self._is_cublas_faster(products, dtype, device_index, is_deterministic))
        return products

    def run_under_autocast(
        self, autocast_type: torch.dtype | None, structure: GraphStructure, seed: int, *tensors: Tensor
    ) -> Sequence[Tensor]:
        """Returns the outputs for `tensors`, computed on their device with the matmul precision of `autocast_type`.

        Autograd sets the device for the backward pass.
        """
        arrays = tensors or (*structure.edges.values(), *structure.batch.values())
        device_index = driver.cuda.get_index()
        if arrays and arrays[0].get_device() != device_index:
            with torch.cuda.device(arrays[0].get_device()):
                return self.run_under_autocast(autocast_type, structure, seed, *tensors)
        dtype = get_default_compute_type() if self._first_float is None else tensors[self._first_float].dtype
        gpu, executable = self._get_executable(self._select_products(structure, dtype, autocast_type, device_index))
        return gpu.index_checker.mask_outputs_on_index_error(executable(structure, seed, *tensors))
