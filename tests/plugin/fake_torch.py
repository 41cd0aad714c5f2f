"""As much of torch.cuda as shows what a real GPU does to a suite. Copy it to a suite as `torch.py`.

There are two GPUs of 1000 bytes, and only the first is used. All processes in the directory share its memory.
"""

import os
import sys
import time
import weakref
from pathlib import Path
from types import ModuleType, SimpleNamespace

TOTAL = 1000
_C = SimpleNamespace(_cuda_getDeviceCount=lambda: 2, _cuda_hasPrimaryContext=lambda device: device == 0)
cuda = sys.modules["torch.cuda"] = ModuleType("torch.cuda")
state = SimpleNamespace(tensors=weakref.WeakSet(), reserved=0, error="", busy=False)


def reserve(size):
    state.reserved = size
    Path(f"gpu-{os.getpid()}").write_text(str(size))


def held_by_others():
    files = [path for path in Path().glob("gpu-*") if path.name != f"gpu-{os.getpid()}"]
    return sum(int(path.read_text() or 0) for path in files if os.path.exists(f"/proc/{path.name[4:]}/cwd"))


def allocated(device=0):
    return sum(tensor.size for tensor in state.tensors)


def synchronize(device=0):
    assert device == 0, "this would have made a context"
    while state.busy:
        time.sleep(1)
    if state.error:
        raise RuntimeError(state.error)


class Tensor:
    def __init__(self, size):
        cuda._initialized = True
        synchronize()
        if held_by_others() + allocated() + size > TOTAL:
            raise RuntimeError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.size = size
        state.tensors.add(self)
        reserve(max(state.reserved, allocated()))


def launch_bad_kernel():
    cuda._initialized = True
    state.error = "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously reported."


def launch_endless_kernel():
    cuda._initialized = state.busy = True


vars(cuda).update(
    torch=sys.modules[__name__],
    _initialized=False,
    _is_in_bad_fork=lambda: False,
    synchronize=synchronize,
    memory_allocated=allocated,
    memory_reserved=lambda device: state.reserved,
    empty_cache=lambda: reserve(allocated()),
    get_device_properties=lambda device: SimpleNamespace(total_memory=TOTAL),
)
