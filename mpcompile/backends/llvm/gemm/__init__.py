"""Matrix multiplication on the CPU: microkernels, cache blocking, sparse operands and tiles within fused kernels."""
