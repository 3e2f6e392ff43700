"""The time of a float32 training sample at batch 1 and at batch 2, with the tiny preset's networks.

ONEDNN_MAX_CPU_ISA=AVX2 python -m tests.benchmarks.cpu_batches
"""

import statistics
import tempfile
import time

import monai_gen
from monai_gen.runner import Workflow
from tests.support import config_path

STEPS, REPEATS = 10, 5


def trainer_of(stage, settings):
    workflow = Workflow(config_path("pipeline"), **settings, **{f"{stage}_trainer::train_handlers": None})
    workflow.initialize()
    return workflow.parser.get_parsed_content(f"{stage}_trainer")


def seconds_a_step(trainer):
    trainer.max_steps, started = trainer.state.step + STEPS, time.perf_counter()
    trainer.run()
    return (time.perf_counter() - started) / STEPS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        shared = {"output_dir": folder, "num_phantoms": 6, "precision": "fp32", "device": "cpu"}
        monai_gen.train(max_steps=2, num_previews=0, stages="autoencoder,diffusion", **shared)
        for stage in ("autoencoder", "diffusion", "controlnet"):
            trainers = [trainer_of(stage, shared | {"batch_size": size}) for size in (1, 2)]
            turns = [[seconds_a_step(trainer) for trainer in trainers] for _ in range(REPEATS)]
            one, two = (statistics.median(times) for times in zip(*turns, strict=True))
            print(f"{stage}: {1e3 * one:.0f} ms at batch 1, {500 * two:.0f} at batch 2, ratio {2 * one / two:.2f}")
