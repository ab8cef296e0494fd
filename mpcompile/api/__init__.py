"""Compiled models as `torch.nn.Module`s, and their integration with PyTorch."""
