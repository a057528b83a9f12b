"""docs/api.md lists every public name, and only existing names, with their actual parameters."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import gender_torch
from gender_torch.inference.recognizer import Recognizer
from gender_torch.models.factory import FEATURE_CLASSES

PACKAGE_DIRECTORY = Path(gender_torch.__file__).parent
REFERENCE = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
ENTRIES = {
    f"{module_name}.{name}": parameter_list
    for module_name, section in re.findall(r"^## `(.*?)`$(.*?)(?=^## |\Z)", REFERENCE, re.MULTILINE | re.DOTALL)
    for name, parameter_list in re.findall(r"^\| `([\w.]+)(\(.*?\))?` \| \S", section, re.MULTILINE)
}


def find_public_names():
    yield from (f"gender_torch.{name}" for name in gender_torch.__all__)
    for path in PACKAGE_DIRECTORY.glob("*/__init__.py"):
        if "__all__" in path.read_text(encoding="utf-8"):
            package_name = f"gender_torch.{path.parent.name}"
            yield from (f"{package_name}.{name}" for name in pkgutil.resolve_name(package_name).__all__)
    for module_name in ("gender_torch.errors", "gender_torch.diagnostics", "gender_torch.inference.results"):
        classes = inspect.getmembers(pkgutil.resolve_name(module_name), inspect.isclass)
        names = (name for name, member in classes if member.__module__ == module_name)
        yield from (f"{module_name}.{name}" for name in names if not name.startswith("_"))
    yield from (f"{member.__module__}.{member.__name__}" for member in FEATURE_CLASSES.values())
    yield from (f"{Recognizer.__module__}.Recognizer.{name}" for name in vars(Recognizer) if not name.startswith("_"))


def test_every_public_name_is_listed():
    assert sorted(set(find_public_names()) - ENTRIES.keys()) == []


@pytest.mark.parametrize("name", ENTRIES)
def test_entry_exists_with_the_listed_parameters(name):
    member = pkgutil.resolve_name(name)
    if ENTRIES[name]:
        parameter_names = [parameter for parameter in inspect.signature(member).parameters if parameter != "self"]
        assert re.findall(r"\w+", ENTRIES[name]) == parameter_names
