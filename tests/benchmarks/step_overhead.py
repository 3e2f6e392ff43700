"""Counts what would keep a GPU waiting in a training step: operators, synchronisations and graphs. It needs no GPU.

python -m tests.benchmarks.step_overhead [--only NAME ...]

Operators are those that reach PyTorch's dispatcher, less views. Synchronisations are counted on a simulated device,
with a progress bar and curves, as in the bundles. Graphs are counted on the CPU, by a backend that compiles nothing.
"""

import argparse
import tempfile

import torch
from ignite.engine import Events
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from torch._dynamo.utils import counters

from monai_gen.handlers import ProgressBar, TensorBoardCurves
from monai_gen.networks.tuning.fast import channels_last
from monai_gen.utils.internals import TorchDispatchMode
from tests.benchmarks.step_counts import StepCounts, small_results_are_one
from tests.devices.process import sim_process
from tests.devices.trainers import TRAINERS, stepper, tiny_trainer


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not (op.is_view or op is torch.ops.aten._unsafe_view.default)
        return op(*args, **kwargs or {})


def optimizer_operators(device="cpu"):
    """In the second step of the `medium` preset's U-Net, with Muon, clipping, a schedule and the EMA."""
    levels = {"num_channels": (64, 128, 192, 256), "attention_levels": (False, False, False, True), "num_res_blocks": 1}
    inputs = {"num_class_embeds": 128, "include_spacing_input": True, "include_fc": True}
    with torch.device("meta"):
        unet = DiffusionModelUNetMaisi(3, 4, 4, num_head_channels=32, resblock_updown=True, **levels, **inputs)
    step = stepper(channels_last(unet.to_empty(device=device)))
    step.bind(torch.device(device), loss_scaling=False)
    for _ in range(2):
        step.backward(torch.ones((), device=device, requires_grad=True), 1)
        for parameter in step.parameters:
            parameter.grad = torch.ones_like(parameter)
        with Operators() as operators:
            step.step()
    return operators.count


def optimizer_operators_on_sim():
    from tests.devices import simdevice

    simdevice.compute = small_results_are_one
    return optimizer_operators("sim")


def synchronisations(name, steps, **options):
    """In each step after the first, which sets up: the step's number, their count and their places."""
    from tests.devices import device_rules

    counter = StepCounts()
    with tempfile.TemporaryDirectory() as logs:
        handlers = [counter, ProgressBar(name), TensorBoardCurves(logs)]
        trainer = tiny_trainer(name, device="sim", max_steps=steps + 1, train_handlers=handlers, **options)
        trainer.run()
    assert trainer.optimizer_step.updates > steps / 2
    assert not device_rules.faults or trainer.precision == "fp16"  # The scaler itself spares an Apple GPU its float64.
    return [(number, step["syncs"], step["sites"]) for number, step in enumerate(counter.steps, start=1)][1:]


def compilations(name, steps):
    """The graphs of the first step, the reasons of any graph breaks, the later graphs, and the trainer."""
    torch.compiler.reset()
    counters.clear()
    graphs, first = [], []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    def use_the_average(trainer):
        first.append(len(graphs))
        trainer.network.eval()  # As validation and previews do.
        trainer.averaged_weights()

    # Some breaks make the compiler pass over a function without counting them. With fullgraph, any break is an error.
    trainer = tiny_trainer(name, max_steps=steps, compile=True, compile_kwargs={"backend": backend, "fullgraph": True})
    trainer.add_event_handler(Events.ITERATION_COMPLETED, use_the_average)
    trainer.run()
    return first[0], list(counters["graph_break"]), len(graphs) - first[0], trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="the beginnings of the trainers' names")
    names = [name for name in TRAINERS if name.startswith(tuple(parser.parse_args().only))]
    with sim_process() as on_sim:
        counts = f"{optimizer_operators()} on the CPU, {on_sim(optimizer_operators_on_sim)} on the device"
        print(f"Operators in an optimiser step of the medium U-Net: {counts}\n")
        titles = "Waits in a step without curves", "With curves", "Graphs", "Graph breaks", "Recompilations in 7 steps"
        print(f"| Trainer | {' | '.join(titles)} |\n" + "|---" * 6 + "|")
        for name in names:
            waits = {number: count for number, count, _ in on_sim(synchronisations, name, 12)}
            with_curves, (graphs, breaks, later, _) = waits.pop(10), compilations(name, 8)
            print(
                f"| {name} | {max(waits.values())} | {with_curves} | {graphs} | {len(breaks)} | {later} |", flush=True
            )


if __name__ == "__main__":
    main()
