"""Finds the faults in every stage's config before the first one runs.

Most of a later stage cannot be built until the earlier ones have trained. So all of it is read, and what needs no
trained network is also built. Handlers are only read, since building one may start something.
"""

import ast
import builtins
from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from pydoc import ErrorDuringImport, locate
from typing import Any

from monai.bundle import ConfigComponent, ConfigExpression, ConfigParser, ReferenceResolver

from monai_gen.errors import UserError, collected, raise_problems, suggestion
from monai_gen.networks import Architecture
from monai_gen.runner.expressions import behind, mapped, referenced_ids, references
from monai_gen.runner.messages import unwrapped_errors
from monai_gen.runner.resolution import LATE_HANDLERS
from monai_gen.runner.signatures import argument_faults
from monai_gen.runner.stages import Stage

_HEADING = "The config has faults, so nothing was run:"
_REFERENCE = "_reference_"
LATENT_CHANNELS = "$@model.latent_channels()"


def check_stages(parser: ConfigParser, stages: Sequence[Stage]) -> None:
    config = parser.get()
    late = [config.get(LATE_HANDLERS, {}).get(stage.engine) for stage in stages]
    keys = behind(config, [*(stage.engine for stage in stages), *references(late)])
    problems = [f"{place}: {fault}" for key in keys for place, fault in _faults(parser, key, config[key])]
    problems += [
        f"{stage.engine} has no _target_. To change one argument, write `{stage.engine}::ARGUMENT: value`."
        for stage in stages
        if isinstance(config[stage.engine], dict) and "_target_" not in config[stage.engine]
    ]
    raise_problems(_HEADING, problems + _cycles(config, keys))
    for stage in stages:
        with collected(problems):
            if stage.check is not None:
                stage.check(parser)
    raise_problems(_HEADING, [*dict.fromkeys(problems)] + _building_faults(parser, stages[1:]))


def _cycles(config: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
    try:
        TopologicalSorter({key: set(referenced_ids(config[key])) for key in keys}).prepare()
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
            yield from ((place, fault) for fault in _component_faults(parser, value))
        for _, inner, item in ReferenceResolver.iter_subconfigs(place, value):
            yield from _faults(parser, inner, item)


def _component_faults(parser: ConfigParser, config: Any) -> list[str]:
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
    return argument_faults(target, component.resolve_args(), complete="_mode_" not in config)


def _expression_faults(parser: ConfigParser, expression: str) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(ReferenceResolver.id_matcher.sub(_REFERENCE, expression[1:]).strip())))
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


def _building_faults(parser: ConfigParser, stages: Sequence[Stage]) -> list[str]:
    if not stages:
        return []
    # Any number of latent channels shows whether a network's other arguments fit together.
    config = mapped(parser.get(), lambda value: 4 if isinstance(value, str) and value == LATENT_CHANNELS else value)
    trial = ConfigParser(config)
    trial.locator, trial.globals = parser.locator, parser.globals
    trial.parse()
    trial.ref_resolver.resolved_content.update(parser.ref_resolver.resolved_content)
    engines, networks = [stage.engine for stage in stages], [key for stage in stages for key in stage.networks]
    problems: list[str] = []
    for key in behind(config, engines, stop_at=("model", "dataset"), handlers=False):
        # The inferer reads only the model's defaults, which an untrained one has too.
        if key not in engines and (key == "inferer" or "model" not in behind(config, [key], stop_at=("dataset",))):
            try:
                with unwrapped_errors():
                    built = trial.get_parsed_content(key)
                    if key in networks:
                        _try_network(Architecture.of(built))
            except Exception as error:
                if not any(problem.endswith(str(error)) for problem in problems):
                    problems.append(f"{key}: {error}")
    return problems


def _try_network(architecture: Architecture) -> None:
    """A recipe completes some networks from others, so only a complete one can be built here."""
    if not argument_faults(architecture.network_class, architecture.arguments, complete=True):
        architecture.skeleton()
