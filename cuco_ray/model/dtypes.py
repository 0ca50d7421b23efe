"""The element types that a tensor may have."""

ITEM_SIZES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint64": 8,
    "uint32": 4,
    "uint16": 2,
    "uint8": 1,
    "bool": 1,
}

# The bits of the significand, with the implied one, and the largest value.
_FLOATS = {
    "float64": (53, 1.7976931348623157e308),
    "float32": (24, 3.4028234663852886e38),
    "float16": (11, 65504.0),
    "bfloat16": (8, 3.3895313892515355e38),
    "float8_e4m3fn": (4, 448.0),
    "float8_e5m2": (3, 57344.0),
}

SHORT_FORMS = {
    "float64": ("double", "fp64", "f64"),
    "float32": ("float", "single", "fp32", "f32"),
    "float16": ("half", "fp16", "f16"),
    "bfloat16": ("bf16",),
    "float8_e4m3fn": ("e4m3", "fp8_e4m3", "float8_e4m3", "fp8e4m3"),
    "float8_e5m2": ("e5m2", "fp8_e5m2", "fp8e5m2"),
    "int64": ("i64", "long"),
    "int32": ("i32", "int"),
    "int16": ("i16", "short"),
    "int8": ("i8",),
    "uint64": ("u64",),
    "uint32": ("u32",),
    "uint16": ("u16",),
    "uint8": ("u8",),
}

# Every accepted spelling, in lower case, with the name that it stands for.
SPELLINGS = {name: name for name in ITEM_SIZES} | {form: name for name, forms in SHORT_FORMS.items() for form in forms}


def is_float(dtype: str) -> bool:
    return "float" in dtype


def limits(dtype: str) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    if is_float(dtype):
        return -_FLOATS[dtype][1], _FLOATS[dtype][1]
    bits = 1 if dtype == "bool" else 8 * ITEM_SIZES[dtype]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if dtype.startswith("int") else (0, (1 << bits) - 1)


def roundoff(dtype: str) -> float:
    """The largest relative error of rounding a normal number to `dtype`. 0 for integers."""
    return 2.0 ** -_FLOATS[dtype][0] if is_float(dtype) else 0.0
