"""The best weights, and stops that are remembered."""

import pytest
import torch
from ignite.engine import Events
from monai.handlers import EarlyStopHandler

from monai_gen import UserError
from monai_gen.handlers import BestWeights, Checkpointer, ModelExport, every_steps
from monai_gen.weights import ModelFolder
from tests.engines.test_trainers import make
from tests.support import QUICK, command, run_config, run_process

LOSSES = [5.0, 3.0, 4.0, 2.0, 2.5, 2.0, 1.0, 3.0, 3.0]


class Scripted:
    """Validates with known losses, and keeps the averaged weights of each step."""

    def __init__(self, crash_at=None):
        self.weights, self.crash_at = {}, crash_at

    def attach(self, trainer):
        trainer.add_event_handler(every_steps(1), self)

    def __call__(self, trainer):
        step = trainer.state.step
        if step == self.crash_at:
            raise ZeroDivisionError
        trainer.state.metrics["val_loss"], trainer.state.validated_step = LOSSES[step - 1], step
        self.weights[step] = trainer.optimizer_step.average[0].clone()


def train(folder, *handlers, steps=8):
    stored = []
    export = ModelExport(lambda *_: stored.append(trainer.optimizer_step.parameters[0].clone()), None, None)
    trainer = make("diffusion", steps=steps, train_handlers=[*handlers, Checkpointer(folder, every_steps=1), export])
    trainer.run()
    return trainer.state.step, stored[0]


def test_the_best_weights_and_the_count_survive_a_crash_and_the_stop_holds(tmp_path):
    first = Scripted(crash_at=6)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, first, BestWeights(patience=2))
    for _ in range(2):
        step, stored = train(tmp_path, Scripted(), BestWeights(patience=2))
        assert step == 6 and torch.equal(stored, first.weights[4]) and not torch.equal(stored, first.weights[5])
    longer = Scripted()
    step, stored = train(tmp_path, longer, BestWeights(patience=2), steps=9)
    assert step == 9 and torch.equal(stored, longer.weights[7])


def test_patience_alone_stores_the_last_weights(tmp_path):
    scripted = Scripted()
    step, stored = train(tmp_path, scripted, BestWeights(keep=False, patience=1))
    assert step == 3 and torch.equal(stored, scripted.weights[3])


def test_a_stock_handlers_stop_at_an_epochs_end_is_remembered(tmp_path):
    for _ in range(2):
        stop = EarlyStopHandler(1, lambda engine: -engine.state.step)
        trainer = make("diffusion", steps=30, train_handlers=[stop, Checkpointer(tmp_path)])
        stop.set_trainer(trainer)
        trainer.run()
        assert trainer.state.step == 10 and [path.name for path in tmp_path.iterdir()] == ["step_000000010.pt"]
    assert trainer.state.output is None


def test_the_settings_store_the_best_validated_autoencoder(tmp_path, log):
    # At this rate the autoencoder soon gets worse.
    settings = QUICK | {"stages": "autoencoder", "validation_interval": 1, "learning_rate": 0.3, "max_steps": 30}
    run = run_config("pipeline", output_dir=tmp_path / "a", keep_best=True, patience=2, **settings)
    scores = [float(line.split("psnr ")[1].split(",")[0]) for line in log.text.splitlines() if "psnr " in line]
    assert len(scores) == scores.index(max(scores)) + 3 < 30
    evaluator = run.parser.get_parsed_content("autoencoder_evaluator")
    evaluator.network, evaluator.weights = ModelFolder.open(tmp_path / "a").network("autoencoder"), None
    evaluator.run()
    assert evaluator.state.metrics["psnr"] == pytest.approx(max(scores), rel=1e-3) != scores[-1]
    with pytest.raises(UserError, match="need held-out cases"):
        run_config("pipeline", output_dir=tmp_path / "b", patience=2, val_fraction=0, **settings)


class StopFirstRank:
    def __init__(self, skip_completed):
        self.skip_completed = skip_completed

    def attach(self, trainer):
        if not trainer.state.rank:
            trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), self)

    def __call__(self, trainer):
        trainer.terminate(skip_completed=self.skip_completed)


@pytest.mark.slow
@pytest.mark.parametrize("skip_completed", [False, True])
def test_a_stop_on_one_rank_stops_both(skip_completed, tmp_path):
    handlers = [
        {"_target_": f"tests.handlers.test_stopping.{StopFirstRank.__name__}", "skip_completed": skip_completed}
    ]
    data = {"num_phantoms": 9, "phantom_size": 16, "max_steps": 9}
    output = run_process(
        command("autoencoder", ranks=2, output_dir=tmp_path, train_handlers=handlers, **data), timeout=200
    )
    assert "stopped training at step 2" in output.stdout
    assert bool(list(tmp_path.glob("model/autoencoder-*"))) != skip_completed
