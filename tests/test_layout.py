import ast

import pytest

from tests.support import ROOT

LAYERS = [
    "utils",
    "diffusion",
    "data",
    "lesions",
    "losses",
    "networks",
    "weights",
    "exchange",
    "inferers",
    "metrics",
    "generation",
    "engines",
    "handlers",
    "segmentation",
    "evaluation",
    "runner",
    "few_labels",
    "sharing",
    "nnunet",
    "cohort",
    "api",
]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_private_parts_of_other_libraries_are_used_in_one_module():
    def uses(path):
        for node in ast.walk(ast.parse(path.read_text())):
            private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
            if private and ast.unparse(node.value) not in ("self", "cls", "super()"):
                yield ast.unparse(node)

    found = {path.name: list(uses(path)) for path in (ROOT / "monai_gen").rglob("*.py")}
    assert found.pop("internals.py") and not {name: own for name, own in found.items() if own}


@pytest.mark.parametrize("layer", ["", *LAYERS])
def test_a_layer_imports_only_those_before_it(layer):
    later = LAYERS[LAYERS.index(layer) + 1 :] if layer else LAYERS[1:]
    forbidden = [f"monai_gen.{name}." for name in later] + ["ignite.", "monai.engines."] * ("metrics" in later)
    paths = list((ROOT / "monai_gen" / layer).glob("**/*.py" if layer else "[!_]*.py"))
    assert paths
    assert not [(p.name, m) for p in paths for m in imported_modules(p) if f"{m}.".startswith(tuple(forbidden))]
