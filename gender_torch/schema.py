"""Frozen configuration dataclasses, and their conversion from and to JSON or YAML values.

`Config.from_dict` is the only validation of types and ranges. Everything after it may assume valid values.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Self, Union, dataclass_transform, get_args, get_origin, get_type_hints

from gender_torch.errors import InputError

Limits = tuple[float, float]
MAX_LIST_LENGTH = 16  # of a list of numbers, such as the layers of a network
_REQUIREMENTS = {bool: "true or false", str: "a string", int: "an integer", float: "a number"}


def define_setting(default: Any, description: str, limits: Limits | None = None) -> Any:
    """Return a field that `gender-torch train` exposes. `limits` are the inclusive bounds of its numbers."""
    return dataclasses.field(default=default, metadata={"description": description, "limits": limits})


def define_constant(default: Any, description: str, limits: Limits | None = None) -> Any:
    """Return a field that affects outputs, and is therefore stored with a model, but has no command-line key."""
    return dataclasses.field(default=default, metadata={"description": description, "limits": limits, "constant": True})


@dataclass_transform(frozen_default=True)
class Config:
    """Every subclass is a frozen dataclass. One with a `type` can be selected from a union by that key.

    A member of a union that has an `entry_point_group` stands for its subclasses that installed packages register.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field]]
    type: ClassVar[str] = ""
    entry_point_group: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        for field in dataclasses.fields(cls):
            if isinstance(field.type, str):  # a plug-in may use `from __future__ import annotations`
                field.type = get_type_hints(cls)[field.name]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate `values` and return their config. Absent keys take their defaults.

        Raises `InputError` with the invalid value and its key, preceded by `prefix`.
        """
        fields = {field.name: field for field in dataclasses.fields(cls)}
        if unknown_keys := values.keys() - fields.keys() - {"type"}:
            raise InputError(f"there is no setting {prefix}{min(map(str, unknown_keys))}")
        return cls(
            **{
                name: parse_value(field.type, values[name], prefix + name, field.metadata.get("limits"))
                for name, field in fields.items()
                if name in values
            }
        )

    def to_dict(self, include_constants: bool = True) -> dict[str, Any]:
        """Return the JSON-compatible values that `from_dict` accepts."""
        values: dict[str, Any] = {"type": self.type} if self.type else {}
        for field in dataclasses.fields(self):
            if include_constants or not field.metadata.get("constant"):
                value = getattr(self, field.name)
                if isinstance(value, Config):
                    value = value.to_dict(include_constants)
                values[field.name] = list(value) if isinstance(value, tuple) else value
        return values


def get_config_classes(union: Any) -> dict[str, type[Config]]:
    """Return the built-in members of a union of configs, by their `type`."""
    return {member.type: member for member in get_args(union) if getattr(member, "type", "")}


def parse_value(annotation: Any, value: Any, key: str, limits: Limits | None = None) -> Any:
    """Validate `value`, the setting `key`, against `annotation` and `limits`, and return it as that type."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any or (value is None and NoneType in arguments):
        return value
    if origin is Literal:
        if value not in arguments:
            raise InputError(f"{key}={value}: choose from {', '.join(map(str, arguments))}")
        return value
    if origin is tuple:
        max_length = MAX_LIST_LENGTH if limits else float("inf")
        if not isinstance(value, list) or len(value) > max_length:
            raise InputError(f"{key}={value}: must be a list" + f" of at most {max_length} numbers" * bool(limits))
        return tuple(parse_value(arguments[0], element, key, limits) for element in value)
    is_union = origin in (UnionType, Union)  # they differ before Python 3.14
    members = [member for member in arguments if member is not NoneType] if is_union else [annotation]
    if members[0] is str and isinstance(value, Mapping):  # a name, or a group of settings in its place
        members = members[1:] or members
    if members[0] in _REQUIREMENTS:
        return _parse_scalar(members[0], value, key, limits)
    if not isinstance(value, Mapping):
        raise InputError(f"{key}={value}: is a group of settings; give {key}.NAME=VALUE")
    if members[0] is dict:
        return dict(value)
    config_class = _select_config_class(members, value.get("type"), key) if len(members) > 1 else members[0]
    return config_class.from_dict(value, f"{key}.")


def _select_config_class(members: Sequence[type[Config]], name: Any, key: str) -> type[Config]:
    """Return the class whose `type` is `name`. Entry points are read only if that is none of `members`."""
    for member in members:
        if member.type and member.type == name:
            return member
    from gender_torch import plugins

    choices, hint = [member.type for member in members if member.type], ""
    for member in members:
        if group := member.entry_point_group:
            entry_points = plugins.find_entry_points(group)
            if isinstance(name, str) and name in entry_points:
                return plugins.load_config_class(member, name, entry_points[name])
            choices += sorted(entry_points)
            hint = f", or install the package that registers it in {group}"
    raise InputError(f"{key}.type={name}: choose from {', '.join(dict.fromkeys(choices))}{hint}")


def _parse_scalar(scalar_type: type, value: Any, key: str, limits: Limits | None) -> Any:
    has_valid_type = type(value) is scalar_type or (scalar_type is float and type(value) is int)
    if not has_valid_type or (limits and not limits[0] <= value <= limits[1]):
        range_text = f" from {limits[0]} to {limits[1]}" if limits else ""
        raise InputError(f"{key}={value}: must be {_REQUIREMENTS[scalar_type]}{range_text}")
    return value
