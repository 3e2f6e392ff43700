import ast

import pytest

from tests.support import ROOT

LAYERS = [
    "diffusion",
    "data",
    "losses",
    "networks",
    "weights",
    "recipes",
    "exchange",
    "inferers",
    "metrics",
    "generation",
    "engines",
    "handlers",
    "segmentation",
    "evaluation",
    "runner",
    "sharing",
    "api",
]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", ["", *LAYERS])
def test_a_layer_imports_only_those_before_it(layer):
    later = LAYERS[LAYERS.index(layer) + 1 :] if layer else LAYERS
    forbidden = [f"monai_gen.{name}." for name in later] + ["ignite.", "monai.engines."] * ("metrics" in later)
    paths = list((ROOT / "monai_gen" / layer).glob("**/*.py" if layer else "[!_]*.py"))
    assert paths
    assert not [(p.name, m) for p in paths for m in imported_modules(p) if f"{m}.".startswith(tuple(forbidden))]
