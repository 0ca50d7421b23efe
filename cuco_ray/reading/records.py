"""Turning loosely written values into a record, guided by the types of its fields."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from cuco_ray.reading.document import COMMA_CURE, Document, Unquoted, Where, canonical
from cuco_ray.reading.text import closest, suggestion

R = TypeVar("R", bound=BaseModel)

_NUMBER = re.compile(r"[-+]?(\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?")


def validate(
    kind: type[R], values: Any, document: Document, where: Where = (), *, overriding: Document | None = None
) -> R:
    """Make a `kind` of `values`, or raise an InputError that names the file, the line and the field.

    A bad value that `overriding` holds is blamed on that instead.
    """
    values = conform(kind, values, document, where)
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        where = (*where, *_written_part(first["loc"], values, missing=first["type"] == "missing"))
        if overriding and _written_part(where[:2], overriding.data, missing=False) == where[:2]:
            document = overriding
        given = f" (given: {_shown(first['input'])})" if isinstance(first["input"], str | int | float) else ""
        own = first.get("ctx", {}).get("error")  # what one of our validators said
        raise document.error(where, f"{str(own or first['msg'] + given).rstrip('.')}.") from None


def _written_part(location: Where, values: Any, *, missing: bool) -> Where:
    """Pydantic's locations also name the members of unions, which the user never wrote."""
    kept = []
    for step in location[:-1] if missing else location:
        if (isinstance(values, dict) and step in values) or (isinstance(values, list) and isinstance(step, int)):
            values = values[step]  # type: ignore[index]
            kept.append(step)
    return (*kept, location[-1]) if missing else tuple(kept)


def _shown(value: object) -> str:
    return "empty" if value is None else repr(value)[:60]


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _form(kind: Any) -> type:
    """How YAML writes this type: as a dict, a list or a scalar."""
    if _is_record(kind) or get_origin(kind) in (dict, Mapping):
        return dict
    return list if get_origin(kind) in (list, tuple, set, frozenset) else str


def conform(kind: Any, value: Any, document: Document, where: Where = ()) -> Any:
    """Respell `value` as `kind` spells it. Only unknown keys and words are errors here; pydantic finds the rest."""
    kind = _bare(kind)
    origin, arguments = get_origin(kind), get_args(kind)
    if value is None or isinstance(value, BaseModel):
        return value
    if origin in (Union, UnionType):
        return _conform_union(arguments, value, document, where)
    if _is_record(kind):
        return _conform_record(kind, value, document, where) if isinstance(value, Mapping) else _plain(value)
    if _form(kind) is dict and isinstance(value, Mapping):
        return {key: conform(arguments[1], item, document, (*where, key)) for key, item in value.items()}
    if _form(kind) is list:
        return _conform_list(arguments, value, document, where)
    if origin is Literal:
        for choice in arguments:
            if canonical(choice) == canonical(value):
                return choice
        raise document.error(where, f"{_shown(value)} is unknown. {suggestion(str(value), map(str, arguments))}")
    if kind in (int, float) and isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]*, ?\d[\w.,+-]*", value):
        raise document.error(where, f"{_shown(value)} is ambiguous. {COMMA_CURE}")
    if kind is int and isinstance(value, str) and re.fullmatch(r"\d{1,3}(\.\d{3})+", value):
        raise document.error(where, f"{value!r} is ambiguous. Write a whole number without separators.")
    if kind in (int, float):
        return _number(value, document, where)
    return _typed(value) if kind is Any else _plain(value)


def _conform_union(members: tuple[Any, ...], value: Any, document: Document, where: Where) -> Any:
    kinds = [_bare(member) for member in members if member is not NoneType]
    if NoneType in members and isinstance(value, Unquoted) and value.lower() == "none" and str not in kinds:
        return None
    form = dict if isinstance(value, Mapping) else list if isinstance(value, list | tuple) else str
    fitting = [kind for kind in kinds if _form(kind) is form] or kinds[:1]
    return conform(fitting[0], value, document, where) if len(fitting) == 1 else _typed(value)


def _conform_record(kind: type[BaseModel], value: Mapping[Any, Any], document: Document, where: Where) -> Any:
    names = {canonical(name): name for name in kind.model_fields}
    result: dict[str, Any] = {}
    for key, item in value.items():
        name = names.get(canonical(key))
        if name is None:
            raise document.error((*where, str(key)), f"unknown key. {_where_it_belongs(str(key), kind)}")
        if name in result:
            raise document.error((*where, str(key)), "given twice. Keep one.")
        field = kind.model_fields[name]
        if item is not None or NoneType in get_args(field.annotation):  # a key with nothing after it keeps its default
            result[name] = conform(field.annotation, item, document, (*where, name))
    return result


def _where_it_belongs(key: str, kind: type[BaseModel]) -> str:
    """A key is often right, but outside its section."""
    inner = {
        name: section
        for section, field in kind.model_fields.items()
        if _is_record(field.annotation)
        for name in field.annotation.model_fields  # type: ignore[union-attr]
    }
    match = closest(key, [*inner, *kind.model_fields])
    if match in inner and match not in kind.model_fields:
        return f"Did you mean {match!r} under {inner[match]!r}?"
    return suggestion(key, kind.model_fields)


def _conform_list(arguments: tuple[Any, ...], value: Any, document: Document, where: Where) -> list[Any]:
    if isinstance(value, str) and arguments[0] is not str:  # text may hold commas of its own
        items: list[Any] = [Unquoted(part.strip()) for part in value.split(",") if part.strip()]
    else:
        items = list(value) if isinstance(value, list | tuple) else [value]
    fixed = len(arguments) > 1 and arguments[1] is not Ellipsis
    return [
        conform(arguments[min(index, len(arguments) - 1) if fixed else 0], item, document, (*where, index))
        for index, item in enumerate(items)
    ]


def _number(value: Any, document: Document, where: Where) -> Any:
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        number = Decimal(value.strip())
        return int(number) if number == number.to_integral_value() else float(number)
    if isinstance(value, str) and re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}", value):
        return int(value, 16)
    if isinstance(value, str | bool) or (isinstance(value, float) and not math.isfinite(value)):
        raise document.error(where, f"must be a number in digits, not {_shown(value)}.")
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value).strip() if isinstance(value, Unquoted) else value


def _typed(value: Any) -> Any:
    """For fields of no fixed type: unquoted scalars become what JSON would make of them."""
    if isinstance(value, Mapping):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if _NUMBER.fullmatch(value):
        return int(Decimal(value)) if value.lstrip("+-").replace("_", "").isdigit() else float(Decimal(value))
    return {"true": True, "false": False}.get(value.lower(), str(value))
