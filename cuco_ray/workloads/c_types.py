"""The element types that C++ source gives its tensors, and whether they fit the declared dtypes."""

import re
from collections import defaultdict

from cuco_ray.model import dtypes

_C_TYPES = {
    "char": "int8",
    "signed char": "int8",
    "long long": "int64",
    "unsigned char": "uint8",
    "unsigned short": "uint16",
    "unsigned": "uint32",
    "unsigned long": "uint64",
    "unsigned long long": "uint64",
    "size_t": "uint64",
    "ssize_t": "int64",
    "ptrdiff_t": "int64",
    "uintptr_t": "uint64",
    "uint": "uint32",
    "float8e4m3": "float8_e4m3fn",
    "float8e5m2": "float8_e5m2",
}
_TENSOR = r'(?:\.|->)\s*tensor\s*\(\s*"(\w+)"\s*\)'
_AS = r"\s*\.\s*(?:template\s+)?as\s*<([^();]+)>\s*\("


def dtype_of(c_type: str) -> str | None:
    """For `const __nv_bfloat16`, `unsigned` or `ncclFloat`."""
    name = re.sub(r"\b(const|volatile|int$|__restrict__)\b|std::|__nv_|\bnv_|__|\bnccl", "", c_type).strip().lower()
    name = name or "int"
    return _C_TYPES.get(name) or dtypes.SPELLINGS.get(name.removesuffix("_t"))


def is_template_parameter(name: str, code: str) -> bool:
    return bool(re.search(rf"[<,]\s*(class|typename)\s+{re.escape(name)}\s*[,>=]", code))


def unaliased(c_type: str, code: str) -> str:
    """Without qualifiers, and with `using` and `typedef` followed where `code` gives a name one meaning."""
    for _ in range(8):
        c_type = " ".join(re.sub(r"\b(const|volatile)\b", "", c_type).split())
        name = re.escape(c_type)
        aliases = re.findall(rf"\busing\s+{name}\s*=([^;]+);|\btypedef\s([^;{{]+)\s{name}\s*;", code)
        meanings = {(using or typedef).strip() for using, typedef in aliases}
        if len(meanings) != 1 or is_template_parameter(c_type, code):
            break
        c_type = meanings.pop()
    return c_type


def views(code: str) -> dict[str, set[str]]:
    """For each tensor, every T of an `.as<T>()` on it, or on a variable that holds nothing else."""
    found = re.findall(_TENSOR + _AS, code)
    for variable, tensor in set(re.findall(rf"\b(\w+)\s*[=({{]\s*\w+{_TENSOR}\s*[;,)}}]", code)):
        others = rf'\b{variable}\s*=(?!=|\s*\w+\.tensor\("{tensor}"\))|[(,]\s*[\w: ]*(Tensor|auto)[\s&]+{variable}\b'
        if not re.search(others, code):
            found += [(tensor, c_type) for c_type in re.findall(rf"(?<![\w.]){variable}{_AS}", code)]
    types = defaultdict(set)
    for tensor, c_type in found:
        types[tensor].add(c_type.strip())
    return {tensor: {unaliased(c_type, code) for c_type in written} for tensor, written in types.items()}


def contradicts(c_type: str, dtype: str) -> bool:
    """Bytes, vectors and structs may view anything."""
    view = dtype_of(c_type)
    if view is None or view in (dtype, "int8", "uint8"):
        return False
    size, view_size = dtypes.ITEM_SIZES[dtype], dtypes.ITEM_SIZES[view]
    if view.startswith("uint") and size < 4:  # the bits of narrow elements, alone or packed
        return False
    return dtypes.is_float(view) or dtypes.is_float(dtype) or view_size != size
