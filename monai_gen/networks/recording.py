"""Networks that are made in Python, and that remember what a model folder needs to know about them."""

import inspect
import json
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from monai_gen.errors import UserError, raise_problems
from monai_gen.networks.architecture import Architecture, known_classes, register_network
from monai_gen.networks.history import History, fingerprint

Network = TypeVar("Network", bound=nn.Module)


def network(network_class: type[Network], /, *args: Any, **arguments: Any) -> Network:
    """An ordinary instance of the class that remembers its arguments, so that a model folder can build it again.

    Args:
        network_class: one of MONAI's networks, or a module class of your own.
        args, arguments: the class's own, as numbers, text, None, and lists or dictionaries of those. The class
            receives a tuple as a list.

    Example::

        unet = monai_gen.network(DiffusionModelUNet, spatial_dims=3, in_channels=4, out_channels=4)
    """
    if not (inspect.isclass(network_class) and issubclass(network_class, nn.Module)):
        raise UserError("network takes a module's class and then its arguments, as in network(AutoencoderKL, 3).")
    architecture = Architecture(name=network_class.__name__, arguments=_recorded(network_class, args, arguments))
    register_unless_taken(network_class)
    # The seed is a draw, so that torch.manual_seed decides the weights and two networks differ.
    made = architecture.build(int(torch.randint(2**62, ())))
    made.monai_gen_history = History(fingerprint(made.parameters()))
    return made


def register_unless_taken(network_class: type[nn.Module]) -> None:
    """A notebook may define a class again, but no class may take the name of another module's."""
    known = known_classes().get(network_class.__name__, network_class)
    if known.__module__ != network_class.__module__:
        raise UserError(
            f"A model folder knows a class by its bare name, and {known.__name__} is already that of "
            f"{known.__module__}. Give your class, or a subclass of it, another name."
        )
    register_network(network_class)


def _recorded(network_class: type, args: tuple, given: dict[str, Any]) -> dict[str, Any]:
    """Every argument by name. The defaults are included, since a later version of the class may have others."""
    name, signature = network_class.__name__, inspect.signature(network_class)
    try:
        bound = signature.bind(*args, **given).arguments
    except TypeError as error:
        raise UserError(f"{name} cannot be built from these arguments: {error}.") from None
    named = [key for key, item in signature.parameters.items() if item.kind is item.POSITIONAL_OR_KEYWORD]
    if len(args) > len(named):
        raise UserError(f"{name}'s arguments are stored by name, so give them as keywords.")
    given = {key: bound[key] for key in named[: len(args)]} | given
    recorded, problems = {}, []
    for key, value in ({key: item.default for key, item in signature.parameters.items()} | given).items():
        try:
            recorded[key] = json.loads(json.dumps(value, default=_as_python, allow_nan=False))
        except (TypeError, ValueError):
            problems += [f"{key} is {value!r}"] if key in given else []
    raise_problems(
        f"A model folder stores only numbers, text, None, lists and dictionaries. Have {name} make these from such:",
        problems,
    )
    return recorded


def _as_python(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError
    return value.tolist()
