"""Finds functions in torch's own libraries."""

import ctypes
import functools

import torch


def addresses(*names: str) -> list[int] | None:
    """Where the functions are, if this torch has all of them."""
    library = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(library, name) for name in names):
        return None
    return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]


@functools.cache
def tensor_queries() -> list[int] | None:
    """The functions that `torch_native.rs` calls, and where a tensor holds their argument.

    Without them the step asks through Python, which is slower.
    """
    functions = addresses(
        "aoti_torch_get_storage_size",
        "aoti_torch_get_storage_offset",
        "_ZN2at6native6is_negERKNS_6TensorE",  # at::native::is_neg(const at::Tensor&)
    )
    probe, place = torch.empty(0, device="cpu"), object.__basicsize__
    # torch's header `python_variable.h` puts the C++ tensor first in the Python object.
    first_word = ctypes.c_size_t.from_address(id(probe) + place).value
    if functions is None or first_word != getattr(probe, "_cdata", None):
        return None
    return [*functions, place]
