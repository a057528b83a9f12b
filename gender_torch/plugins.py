"""Config classes that installed packages register as entry points. This module does not import torch.

A name selects only among installed entry points, so a model file cannot make us import anything else.
"""

import dataclasses
import hashlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gender_torch.errors import InputError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def find_entry_points(group: str) -> dict[str, list["EntryPoint"]]:
    """Return the installed entry points of `group` by name, without loading any. Packages may repeat a name."""
    from importlib.metadata import entry_points  # built-in types do not need this import

    entry_points_by_name: dict[str, list[EntryPoint]] = {}
    for entry_point in entry_points(group=group):
        entry_points_by_name.setdefault(entry_point.name, []).append(entry_point)
    return entry_points_by_name


def format_packages(entry_points: list["EntryPoint"]) -> str:
    """Return the name and version of each package that registers one of `entry_points`."""
    return " and ".join(sorted(f"{item.dist.name} {item.dist.version}" for item in entry_points if item.dist))


def load_config_class(base_class: Any, name: str, entry_points: list["EntryPoint"]) -> Any:
    """Return the subclass of `base_class` that `entry_points`, which all have `name`, refer to.

    Raises `InputError` if there is more than one, or if it cannot be imported or is not a valid config class.
    """
    description = f"the plug-in {name} of {format_packages(entry_points)}"
    if len(entry_points) > 1:
        raise InputError(f"{description} is ambiguous; uninstall all but one of those packages")
    try:
        config_class = entry_points[0].load()
    except (Exception, SystemExit) as error:  # the import runs the package's code
        raise InputError(f"{description} cannot be imported: {type(error).__name__}: {error}") from error
    if base_class not in getattr(config_class, "__mro__", ()):
        raise InputError(f"{description}: {entry_points[0].value} must be a subclass of {base_class.__name__}")
    if config_class.type != name:
        raise InputError(f"{description}: {config_class.__name__}.type must be {name!r}, got {config_class.type!r}")
    for field in dataclasses.fields(config_class):
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise InputError(f"{description}: {config_class.__name__}.{field.name} must have a default")
    return config_class


def compute_plugin_version(config: Any) -> str:
    """Return the package version of the plug-in `config` with a digest of its source, or "" for a built-in config.

    The digest covers the Python files of the top-level package, since an editable install changes without a release.
    """
    if not (group := getattr(config, "entry_point_group", "")):
        return ""
    entry_points = find_entry_points(group).get(config.type, [])
    digest = hashlib.blake2b(digest_size=4)
    for entry_point in entry_points:
        if spec := importlib.util.find_spec(entry_point.module.partition(".")[0]):
            roots = spec.submodule_search_locations or []
            paths = [path for root in roots for path in Path(root).rglob("*.py")] or [Path(spec.origin or "")]
            for path in sorted(filter(Path.is_file, paths)):
                digest.update(path.read_bytes())
    return f"{format_packages(entry_points)}, source {digest.hexdigest()}"
