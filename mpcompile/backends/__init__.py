"""The back ends, which generate executable code from a program: LLVM, Triton, eager PyTorch and ONNX."""
