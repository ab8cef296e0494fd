"""Times files in onnxruntime's CUDA provider, with inputs and outputs bound on the device."""

from collections import Counter
from pathlib import Path
from typing import Any

import onnxruntime

from benchmarks.onnx import exports
from benchmarks.onnx.measure import (
    Result,
    compute_relative_error,
    make_input_arrays,
    make_mismatch_result,
    make_session_options,
    measure_or_report_failure,
    read_profile,
)
from benchmarks.speed.cases import Case
from benchmarks.speed.measure import measure_median_time

PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
TOLERANCE = 2e-2
"""The relative error limit. It admits float16, and TF32, which the provider uses for matmuls by default."""
_SHAPE_BYTES = 256
"""Smaller results are shapes, which onnxruntime computes on the host by design."""
_BUDGET_SECONDS = 0.08
_WARM_UP_RUNS = 2


class DeviceBenchmark:
    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        [self.expected], input_arrays = (
            exports.compute_expected_outputs(case, device),
            make_input_arrays(case, case.samples[0]),
        )
        self.inputs = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x, device) for name, x in input_arrays.items()}

    def _start_bound_session(self, path: Path) -> tuple[Any, Any]:
        """Returns a profiled session for `path` and its I/O binding on the device."""
        session = onnxruntime.InferenceSession(
            path, make_session_options(path, profiled=True), [PROVIDERS[self.device]]
        )
        if PROVIDERS[self.device] not in session.get_providers():
            raise SystemExit(f"onnxruntime could not start its {PROVIDERS[self.device]}")
        binding = session.io_binding()
        for x in session.get_inputs():
            binding.bind_ortvalue_input(x.name, self.inputs[x.name])
        binding.bind_output(session.get_outputs()[0].name, self.device)
        return session, binding

    def _count_host_operators(self, session: Any) -> dict[str, int]:
        """Counts by type the host-device copies, and the operators that computed more than a shape on the host."""
        return Counter(
            event["args"]["op_name"]
            for event in read_profile(session)
            if event["args"]["op_name"].startswith("Memcpy")
            or (
                event["args"]["provider"] != PROVIDERS[self.device] and int(event["args"]["output_size"]) > _SHAPE_BYTES
            )
        )

    def _check_and_time(self, path: Path) -> Result:
        """Returns the time, error and host operators of the model at `path`, or a failure if its output is incorrect.

        Only the first call is profiled. Calls are synchronous, so the times include all work on the device.
        """
        session, binding = self._start_bound_session(path)
        session.run_with_iobinding(binding)
        host, error = self._count_host_operators(session), self._compute_error(binding)
        if not error <= TOLERANCE:
            return make_mismatch_result(error)
        for _ in range(_WARM_UP_RUNS):
            session.run_with_iobinding(binding)
        seconds = measure_median_time(lambda: session.run_with_iobinding(binding), _BUDGET_SECONDS)
        return {"seconds": seconds, "error": error, "host": host}

    def _compute_error(self, binding: Any) -> float:
        return compute_relative_error(binding.copy_outputs_to_cpu()[0], self.expected, self.case.model.exact)

    def measure_file(self, path: Path) -> Result:
        return measure_or_report_failure(path, self._check_and_time)
