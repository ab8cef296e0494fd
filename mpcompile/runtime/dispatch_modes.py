"""Detects PyTorch's dispatch modes, which observe operator calls and cannot observe a generated kernel."""

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
count_dispatch_modes = torch._C._len_torch_dispatch_stack
"""Returns the number of `TorchDispatchMode`s that are active on this thread."""


def is_recording_mode_active() -> bool:
    """Returns whether a mode records or replays calls, as `make_fx`, `FakeTensorMode` and selective checkpointing do.

    These are the modes under which `torch.compile` compiles. They need the model as one functional operator, since an
    eager call reads the indices on the host and its operators depend on what earlier calls have cached.
    """
    if _is_key_included(_PRE_DISPATCH):
        return True
    return count_dispatch_modes() > 0 and any(
        mode.is_infra_mode() or mode.ignore_compile_internals() for mode in _get_current_dispatch_mode_stack()
    )
