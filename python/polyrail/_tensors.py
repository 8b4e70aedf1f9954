"""A torch tensor as a value: a safetensors file with one entry."""

import json
import math
from typing import Any

from polyrail.errors import InvalidError

_ALIGNMENT = 64
_NAME = "tensor"
_TYPES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}


def encode(tensor: Any) -> tuple[bytes, Any]:
    """The value's two parts. The second shares the memory of a contiguous tensor on the CPU."""
    import torch  # type: ignore[import-not-found,unused-ignore]

    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise InvalidError(f"expected a dense torch tensor, not this {type(tensor).__name__}")
    if (dtype := _TYPES.get(str(tensor.dtype).removeprefix("torch."))) is None:
        raise InvalidError(f"the safetensors format cannot name the type {tensor.dtype}: use put and get_into")
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    # A tensor of one item counts as contiguous whatever its stride, which `view` then refuses.
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    header = json.dumps({_NAME: {"dtype": dtype, "shape": tensor.shape, "data_offsets": [0, len(data)]}})
    header += " " * (-(8 + len(header)) % _ALIGNMENT)
    return len(header).to_bytes(8, "little") + header.encode(), data


def decode(key: str, value: memoryview) -> Any:
    """The tensor shares the value's memory."""
    import torch  # type: ignore[import-not-found,unused-ignore]

    start = 8 + int.from_bytes(value[:8], "little")
    try:
        header = json.loads(bytes(value[8:start]))[_NAME]
        [dtype] = [getattr(torch, name) for name, code in _TYPES.items() if code == header["dtype"]]
        if math.prod(header["shape"]) == 0:
            return torch.empty(header["shape"], dtype=dtype)
        return torch.frombuffer(value[start:], dtype=dtype).reshape(header["shape"])
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InvalidError(f"{key!r} does not hold a tensor that put_tensor stored") from error
