"""Rules about imports that import-linter cannot express. Its contracts are in pyproject.toml."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = "gender_torch"
TENSOR_PACKAGES = {"features", "hmm", "ica", "models", "tensors"}
MODULES = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in (ROOT / PACKAGE).rglob("*.py")}


def list_imported_names(module):
    """Yield the dotted names that `module` imports, including inside functions."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module}: imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTED_NAMES = {module: set(list_imported_names(module)) for module in MODULES}
LIBRARIES = {
    module: {name.split(".")[0] for name in names} - {PACKAGE, *sys.stdlib_module_names}
    for module, names in IMPORTED_NAMES.items()
}


def test_tensor_packages_do_not_import_the_gender_labels():
    importers = [module for module in MODULES if f"{PACKAGE}.LABELS" in IMPORTED_NAMES[module]]
    assert importers and not [module for module in importers if module.split(".")[1] in TENSOR_PACKAGES]


def test_every_library_is_a_declared_dependency_with_a_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *project["optional-dependencies"]["whisper"]]
    declared = {re.fullmatch(r"([\w-]+)>=[\d.]+", line)[1] for line in lines}
    providers = packages_distributions()
    used = set().union(*LIBRARIES.values()) - {"triton"}  # comes with torch, where it can be used
    assert [name for name in used if not declared & set(providers.get(name, ()))] == []


@pytest.mark.parametrize(
    "use",
    [
        "from gender_torch.hmm import *; HMM(GaussianMixture(2, 2, 3)).fit(torch.randn(4, 30, 3), passes=2)",
        "from gender_torch.ica import *; pool = SegmentPool([torch.randn(500)], 4, 0.95); "
        "Infomax(4).fit(pool.index_select(0, torch.arange(400)), steps=20)",
    ],
    ids=["hmm", "ica"],
)
def test_hmm_and_ica_work_with_torch_alone(use):
    absent = sorted(set().union(*LIBRARIES.values()) - {"torch", "filelock"})  # torch needs filelock itself
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import torch; {use}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
