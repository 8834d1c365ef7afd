"""Checks users' arguments, and converts them to the flat arrays of the native module without needless copies."""

import operator
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats: TypeAlias = NDArray[np.float32]
Keys: TypeAlias = NDArray[np.uint64]
Shape: TypeAlias = tuple[int, ...]

NO_KEYS: Keys = np.empty(0, np.uint64)


def as_array(values: ArrayLike) -> NDArray[Any]:
    """Like `np.asarray`, but also takes torch tensors that need a gradient or have a dtype that numpy lacks."""
    torch = sys.modules.get("torch")
    tensor: Any = values
    if torch is not None and isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
        return np.asarray(tensor.detach().float())
    return np.asarray(values)


def _as_key(number: Any) -> int:
    key = operator.index(number)
    if not -(2**63) <= key < 2**64:
        raise ValueError(f"an id must fit in 64 bits, but one is {key}")
    return key % 2**64


def as_keys(ids: ArrayLike) -> tuple[Keys, Shape]:
    """Returns the ids as flat keys, and their shape. A negative id is the key with the same 64 bits."""
    array = as_array(ids)
    if array.dtype.kind in "fO" and not hasattr(ids, "dtype"):
        # numpy finds no integer dtype for an empty list, nor for a list that has both -1 and 2**63.
        try:
            return np.array([_as_key(number) for number in np.array(ids, object).flat], np.uint64), array.shape
        except TypeError as error:
            raise TypeError(f"ids must be integers: {error}") from None
    if array.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers, but their dtype is {array.dtype}")
    wide = np.int64 if array.dtype.kind == "i" else np.uint64
    return np.require(array, wide, ("C", "A")).reshape(-1).view(np.uint64), array.shape


def as_floats(values: ArrayLike, shape: Shape, what: str) -> Floats:
    """Returns `values`, which must have `shape`, as flat float32. `what` names the argument in errors."""
    array = as_array(values)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{what} must be real numbers, but their dtype is {array.dtype}")
    if array.shape != shape and not (array.shape == (0,) and 0 in shape):
        raise ValueError(f"{what} must have shape {shape}, but have shape {array.shape}")
    return np.require(array, np.float32, ("C", "A")).reshape(-1)


def as_count(number: int, what: str, bits: int = 32) -> int:
    """Returns `number` as an `int`, after checking that it is an integer that fits in `bits` unsigned bits."""
    try:
        count = operator.index(number)
    except TypeError:
        raise TypeError(f"{what} must be an integer, but is {number!r}") from None
    if not 0 <= count < 2**bits:
        raise ValueError(f"{what} must be from 0 to 2**{bits} - 1, but is {count}")
    return count


def as_names(names: Any, what: str) -> list[str] | None:
    """Returns `names` as a list. A single string is refused, because it would be read as a list of letters."""
    if isinstance(names, str):
        raise TypeError(f"{what} must be a list of names, such as [{names!r}]")
    return None if names is None else list(names)
