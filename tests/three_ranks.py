"""Run by ``torchrun -m tests.three_ranks FOLDER``. Each rank leaves what it saw in a few short trainings there."""

import copy
import json
import logging
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from ignite.engine import Events

from monai_gen import distributed
from monai_gen.handlers import Checkpointer
from monai_gen.utils.files import content_checksum
from tests.devices.trainers import tiny_trainer


def weights(trainer):
    tensors = [x for step in trainer.optimizer_steps for x in (*step.parameters, *step.average)]
    return content_checksum(torch.cat([x.detach().flatten() for x in tensors]).tolist())


def resuming(name):
    unbroken, resumed, states = tiny_trainer(name, max_steps=5), tiny_trainer(name, max_steps=5), []
    keep = Events.ITERATION_COMPLETED(once=3)
    unbroken.add_event_handler(keep, lambda: states.append(copy.deepcopy(unbroken.state_dict())))
    unbroken.run()
    resumed.load_state_dict(states[0])
    resumed.run()
    return weights(unbroken), weights(resumed)


def a_bad_loss_on_one_rank():
    def term(batch, output):
        return torch.tensor(torch.inf if (distributed.rank(), trainer.state.step) == (1, 1) else 0.0)

    trainer = tiny_trainer("segmenter", max_steps=3, loss_terms={"planted": term})
    with mock.patch.object(logging.getLogger("monai_gen.engines.faults"), "warning") as warning:
        trainer.run()
    return trainer.optimizer_step.updates, [call.args[0] % call.args[1:] for call in warning.call_args_list]


def a_stop_on_one_rank_within_a_step():
    trainer = tiny_trainer("segmenter", max_steps=3, accumulation_steps=3)
    if distributed.rank() == 2:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=4), lambda: trainer.terminate())
    trainer.run()
    return trainer.state.step, trainer.state.iteration


def agreements(folder):
    """The calls of ``all_reduce`` in each iteration but the last. Gradients do not go through it."""
    trainer, calls = tiny_trainer("segmenter", max_steps=2, accumulation_steps=3), Counter()
    Checkpointer(folder).attach(trainer)
    all_reduce = dist.all_reduce

    def counted(*args, **kwargs):
        calls[trainer.state.iteration] += 1
        return all_reduce(*args, **kwargs)

    with mock.patch.object(dist, "all_reduce", counted):
        trainer.run()
    return [calls[iteration] for iteration in range(1, 6)]


def main(folder):
    distributed.start(torch.device("cpu"))
    seen = {
        "resuming": [resuming(name) for name in ("autoencoder with discriminator", "ControlNet")],
        "bad loss": a_bad_loss_on_one_rank(),
        "stop": a_stop_on_one_rank_within_a_step(),
        "agreements": agreements(folder / "checkpoints"),
    }
    (folder / f"{distributed.rank()}.json").write_text(json.dumps(seen))
    distributed.stop()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
