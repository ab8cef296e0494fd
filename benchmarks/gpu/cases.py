"""Defines the CPU benchmark's cases on a device, with graphs that are large enough for a GPU."""

import functools
from dataclasses import dataclass, replace

import torch

from benchmarks.speed import cases
from benchmarks.speed.graphs import GRAPHS, Sample, generate_heavy_tailed_graph

_LARGE_GRAPHS = {
    "github": GRAPHS["github"],
    "generated-2.4M": lambda: generate_heavy_tailed_graph(170_000, 2_400_000),
    "generated-20M": lambda: generate_heavy_tailed_graph(1_400_000, 20_000_000),
}


@dataclass(frozen=True)
class DeviceCase(cases.Case):
    device: str = "cuda"

    @property
    def is_large(self) -> bool:
        return self.graph in _LARGE_GRAPHS or super().is_large

    @functools.cached_property
    def samples(self) -> list[Sample]:
        return [
            replace(
                sample, **{name: x.to(self.device) for name, x in vars(sample).items() if isinstance(x, torch.Tensor)}
            )
            for sample in {**GRAPHS, **_LARGE_GRAPHS}[self.graph]()
        ]

    def build_baseline(self) -> torch.nn.Module:
        return super().build_baseline().to(self.device)

    @functools.cached_property
    def _compiled_module(self) -> torch.nn.Module:
        return super().build_mpcompile().to(self.device)

    def build_mpcompile(self, backend: str = "auto") -> torch.nn.Module:
        if backend != "auto":
            return super().build_mpcompile(backend).to(self.device)
        # The module is reused, so the running statistics that training steps changed must be reset.
        return self.load_baseline_weights(self._compiled_module)

    def make_arguments(self, sample: Sample) -> dict[str, torch.Tensor]:
        return {name: x.to(self.device) for name, x in super().make_arguments(sample).items()}


def _list_cases(name: str, model: cases.Model) -> list[DeviceCase]:
    """Returns the cases of `model`: one for each large graph, and one for its small graph.

    A model that needs edge types, positions or a batch uses only the CPU benchmark's large graph, which has them.
    """
    graph, width = model.large
    return [
        *(DeviceCase(name, large, width) for large in ([graph] if model.inputs else _LARGE_GRAPHS)),
        DeviceCase(name, *model.small),
    ]


CASES = {case.key: case for name, model in cases.MODELS.items() for case in _list_cases(name, model)}
