"""One output folder through random steps. After each, the run has refused with a cause, or all in it is consistent."""

import shutil
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, event, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from ignite.engine import Events

import monai_gen
from monai_gen.errors import UserError
from monai_gen.utils.modalities import MODALITY_CODES
from monai_gen.weights import ModelFolder
from tests.runner.cohort import LEAST, Cohort
from tests.support import read_json, run_config

CHANGES = {
    "nothing": lambda run, n: None,
    "add a case": lambda run, n: run.cohort.put(max(run.cohort.rows) + 1, modality=["mri_t1", "mri_t2"][n % 2]),
    "edit a case": lambda run, n: run.cohort.put(run.pick(n), version=n + 1),
    "remove a case": lambda run, n: len(run.cohort.rows) > 3 and run.cohort.remove(run.pick(n)),
    "delete the cache": lambda run, n: shutil.rmtree(run.cohort.run / "cache", ignore_errors=True),
    "delete the checkpoints": lambda run, n: shutil.rmtree(run.cohort.run / "checkpoints", ignore_errors=True),
    "more steps": lambda run, n: run.lengthen(["autoencoder", "diffusion", "controlnet"][n % 3]),
    "another setting": lambda run, n: run.toggle(
        *[("mr_percentiles", [2, 98]), ("diffusion_loss", "l1"), ("num_steps", 2), ("max_masks", 1)][n % 4]
    ),
}
# Two steps then show the witness every case.
BATCHES = {"diffusion_batch_size": 6, "controlnet_batch_size": 6}
STAGES = [LEAST["stages"], LEAST["stages"], "autoencoder", "encode", "diffusion", "controlnet,generate", "generate"]
changes = st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.integers(0, 11)), min_size=1, max_size=2)
mostly = st.sampled_from([True, True, False])


class Stopped(Exception):
    pass


class Witness:
    """Notes what the trainers really use, and stops one of them after its next step."""

    def __init__(self):
        self.modalities, self.scale, self.stop = set(), None, None

    def attach(self, trainer):
        @trainer.on(Events.ITERATION_STARTED)
        def note():
            self.modalities |= set(np.ravel(trainer.state.batch.get("modality", [])).tolist())
            if type(trainer).__name__ == "DiffusionTrainer":
                self.scale = trainer.codec.scale.flatten().tolist()

        @trainer.on(Events.ITERATION_COMPLETED | Events.COMPLETED)
        def stop():
            if type(trainer).__name__ == self.stop and trainer.finished:
                raise Stopped


class Run(RuleBasedStateMachine):
    def __init__(self, trained):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.cohort, self.settings, self.described, self.witness = Cohort(self.folder), dict(BATCHES), {}, Witness()
        shutil.copytree(trained, self.cohort.run)
        self.witness.modalities.add(MODALITY_CODES["mri_t1"])
        self.check_model()

    def teardown(self):
        shutil.rmtree(self.folder)

    def pick(self, number):
        return list(self.cohort.rows)[number % len(self.cohort.rows)]

    def lengthen(self, stage):
        self.settings[f"{stage}_steps"] = self.settings.get(f"{stage}_steps", 2) + 2

    def toggle(self, name, value):
        if self.settings.pop(name, None) is None:
            self.settings[name] = value

    def attempt(self, changes, command):
        """Whether the command ran, to its end or to a stop. Any error but a refusal fails the test."""
        for name, number in changes:
            CHANGES[name](self, number)
        try:
            command()
            event("ran")
        except UserError as error:
            event("refused")
            assert len(str(error).split()) > 6
            return False
        except RuntimeError as error:
            event("stopped")
            assert isinstance(error.__cause__, Stopped), error
        finally:
            self.check_model()
        return True

    @rule(
        changes=changes,
        stages=st.sampled_from(STAGES),
        accept=mostly,
        stop=st.sampled_from([None, None, "AutoencoderTrainer", "DiffusionTrainer", "ControlNetTrainer"]),
    )
    def train(self, changes, stages, accept, stop):
        self.witness.stop = stop
        own = {"stages": stages, "accept_changes": accept, "train_handlers": [self.witness]}
        if self.attempt(changes, lambda: self.cohort.train(**self.settings | own)):
            self.check_samples(self.cohort.run / "samples")

    @rule(changes=changes, accept=mostly, seed=st.integers(0, 1))
    def generate(self, changes, accept, seed):
        own = {"model_dir": self.cohort.run, "masks": self.cohort.list, "output_dir": self.folder / "out"}
        own |= {"seed": seed, "num_steps": 1, "precision": "fp32", "accept_changes": accept}
        if self.attempt(changes, lambda: run_config("generate", **own)):
            rows = self.check_samples(self.folder / "out")
            assert [row["seed"] for row in rows] == [seed] * len(self.cohort.rows)

    def check_model(self):
        manifest = ModelFolder.open(self.cohort.run).manifest
        sums = {part: stored.sha256 for part, stored in manifest.networks.items()}
        trained_with = {
            "autoencoder": [manifest.intensity],
            "unet": [sums["autoencoder"], manifest.intensity, manifest.latent, manifest.process, manifest.conditioners],
            "controlnet": [sums.get("unet"), manifest.latent, manifest.labels.seen, manifest.scans],
        }
        for part, checksum in sums.items():
            if part == "unet" and checksum not in self.described and self.witness.scale:
                assert manifest.latent.scale == pytest.approx(self.witness.scale)
            assert self.described.setdefault(checksum, trained_with[part]) == trained_with[part], part
        if manifest.scans:
            assert {MODALITY_CODES[name] for name in manifest.scans.modalities} <= self.witness.modalities

    def check_samples(self, folder):
        """Each listed one is what today's model makes of its patient's present mask."""
        rows = read_json(folder / "dataset.json")["training"] if (folder / "dataset.json").exists() else []
        patients = {f"p{number}": row for number, row in self.cohort.rows.items()}
        assert len({row["name"].partition("_")[0] for row in rows}) == len(rows)
        model = monai_gen.load(self.cohort.run, precision="fp32") if rows else None
        for row in rows:
            mask, options = None, {"seed": row["seed"], "num_steps": row["num_steps"]}
            if ModelFolder.open(self.cohort.run).has("controlnet"):
                own = patients[row["name"].partition("_")[0]]
                mask = shutil.copy(self.folder / own["label"], self.folder / f"{row['case']}.nii")
                options["modality"] = own["modality"]
            fresh = model.generate(mask, **options)
            assert np.array_equal(nib.load(folder / row["image"]).get_fdata(), fresh.image[0]), row["name"]
        return rows


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    cohort = Cohort(tmp_path_factory.mktemp("history"))
    cohort.train(**BATCHES)
    return cohort.run


@pytest.mark.parametrize(("histories", "steps"), [(2, 5), pytest.param(25, 10, marks=pytest.mark.slow)])
def test_any_history_is_refused_or_consistent(histories, steps, trained):
    options = settings(
        max_examples=histories,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(lambda: Run(trained)), settings=options)
