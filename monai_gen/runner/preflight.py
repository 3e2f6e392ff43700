"""Reads every stage's config for faults before the first one runs. It builds nothing, which the trial then does."""

import ast
import builtins
from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from pydoc import ErrorDuringImport, locate
from typing import Any

from monai.bundle import ConfigComponent, ConfigExpression, ConfigParser, ReferenceResolver

from monai_gen.errors import UserError, collected, raise_problems, suggestion
from monai_gen.networks.backbones import OFFERED
from monai_gen.runner.merging import shipped_pipeline
from monai_gen.runner.recipe import RECIPE_VALUES
from monai_gen.runner.references import (
    REFERENCE,
    dependencies,
    recipe_reads,
    referenced_ids,
    references,
    without_handlers,
)
from monai_gen.runner.run import Run
from monai_gen.runner.signatures import argument_faults
from monai_gen.runner.stages import Stage

_REFERENCE = "_reference_"


def check_stages(run: Run, stages: Sequence[Stage]) -> None:
    config, engines, parser = run.config, [stage.engine for stage in stages], run.parser()
    parser.get_parsed_content("stages")  # This also imports what the config imports.
    keys = dependencies(config, engines)
    problems = [f"{place}: {fault}" for key in keys for place, fault in _faults(parser, key, config[key])]
    shipped = shipped_pipeline()
    problems += [
        f"{key} has no _target_. To change one argument, write `{key}::ARGUMENT: value`."
        for key in keys
        if isinstance(config[key], dict) and "_target_" not in config[key]
        if key in engines or "..." in config[key] or ConfigComponent.is_instantiable(shipped.get(key))
    ]
    problems += [
        f"The recipe has no value '{name}'.{suggestion(name, RECIPE_VALUES)}"
        for name in recipe_reads([config[key] for key in keys]) - RECIPE_VALUES.keys()
    ]
    problems += [
        f"initialize uses @{name}, but each stage builds its own. Change `{name}::ARGUMENT`, or add a handler."
        for name in sorted(set(references(config.get("initialize"))) & set(keys))
        if ConfigComponent.is_instantiable(config[name])
    ]
    # An engine's handlers are attached after it is built, so they may refer to it.
    problems += _cycles({key: without_handlers(config[key]) if key in engines else config[key] for key in keys})
    raise_problems("The config has faults, so nothing was run:", problems)


def _cycles(config: Mapping[str, Any]) -> list[str]:
    try:
        TopologicalSorter({key: set(referenced_ids(value)) for key, value in config.items()}).prepare()
    except CycleError as error:
        return [f"These refer to each other: {' <- '.join(error.args[1])}."]
    return []


def _faults(parser: ConfigParser, place: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        for name in (name for name in referenced_ids(value) if name not in parser):
            yield place, f"@{name} is not in the config.{suggestion(name, parser.get())}"
        if ConfigExpression.is_expression(value):
            yield from ((place, fault) for fault in _expression_faults(parser, value))
    elif isinstance(value, dict | list):
        if ConfigComponent.is_instantiable(value) and "_disabled_" not in value:
            yield from ((place, fault) for fault in _component_faults(parser, place, value))
        for _, inner, item in ReferenceResolver.iter_subconfigs(place, value):
            yield from _faults(parser, inner, item)


def _component_faults(parser: ConfigParser, place: str, config: Any) -> list[str]:
    component = ConfigComponent(config, locator=parser.locator)
    if isinstance(target := component.resolve_module_name(), str):
        if target.startswith(("@", "$")):
            return []
        try:
            target = locate(target)
        except ErrorDuringImport as error:
            return [f"its _target_ cannot be imported: {error}"]
        if target is None:
            return [f"its _target_, {config['_target_']}, is not found. Check the name, and that it can be imported."]
    given = component.resolve_args().keys() - (OFFERED if place == "unet_network" else set())
    return argument_faults(target, sorted(given), complete="_mode_" not in config)


def _expression_faults(parser: ConfigParser, expression: str) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(REFERENCE.sub(_REFERENCE, expression[1:]).strip())))
    except SyntaxError as error:
        return [f"{expression} is not Python: {error.msg}."]
    local = {node.arg for node in nodes if isinstance(node, ast.arg)} | {_REFERENCE}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names = {name: value for name, value in (vars(builtins) | parser.globals).items() if name not in local}

    def found(node: ast.AST) -> Any:
        """What a dotted name stands for, or None if it depends on a value."""
        if isinstance(node, ast.Name) and node.id not in local and node.id not in names:
            raise UserError(f"'{node.id}' is not defined. Add `$import {node.id}` to imports, or write @{node.id}.")
        if isinstance(node, ast.Attribute) and (owner := found(node.value)) is not None:
            if not hasattr(owner, node.attr):
                raise UserError(f"there is no {ast.unparse(node)}.{suggestion(node.attr, dir(owner))}")
            return getattr(owner, node.attr)
        return names.get(node.id) if isinstance(node, ast.Name) else None

    faults: list[str] = []
    for node in nodes:
        with collected(faults):
            found(node)
            if isinstance(node, ast.Call) and (target := found(node.func)) is not None:
                faults += argument_faults(target, [word.arg for word in node.keywords if word.arg], complete=False)
    return list(dict.fromkeys(faults))
