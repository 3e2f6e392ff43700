"""Translation between named contrasts, of which a case may lack some."""

import json
from collections import Counter

import nibabel as nib
import numpy as np
import pytest
import torch

import monai_gen
from monai_gen.data import check_data, read_data_list
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.training.contrast_pairs import translation_pairs
from monai_gen.data.training.pairs import PairedScans
from monai_gen.data.training.patches import Patch
from monai_gen.errors import UserError
from monai_gen.networks import Codec
from monai_gen.networks.conditioners.volumes import ScanConditioner
from monai_gen.weights import ModelFolder
from tests.support import QUICK, read_json, run_config, save_nifti, small_autoencoder

NAMES = ("t1", "flair", "t1c")
HAS = {"p0": NAMES, "p1": NAMES, "p2": ("flair", "t1c"), "p3": ("t1", "t1c"), "p4": ("t1",)}
SHAPE = (12, 10, 6)
AFFINE = np.array([[0, -1.0, 0, 9], [-1, 0, 0, 4], [0, 0, 3, -2], [0, 0, 0, 1]])
SHORT = {key: value for key, value in QUICK.items() if key not in ("num_steps", "roi_labels") and "phantom" not in key}


def scan(patient, name):
    rng = np.random.default_rng([int(patient[1:]), NAMES.index(name)])
    return (rng.random(SHAPE) * 300 + 7).astype(np.float32)


def file(patient, name):
    return f"{patient}/{patient}_{name}.nii.gz" if name in HAS[patient] else None


def listing(folder, name, rows, **header):
    (folder / name).write_text(json.dumps({**header, "training": rows}))
    return folder / name


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cohort")
    for patient, names in HAS.items():
        for name in names:
            save_nifti(folder / file(patient, name), scan(patient, name), AFFINE)
        channels = [scan(patient, name) * (name in names) for name in NAMES]
        save_nifti(folder / "stacked/all" / f"{patient}.nii.gz", np.stack(channels, -1), AFFINE)
    listing(folder, "gaps.json", [{"image": [file(p, name) for name in NAMES]} for p in HAS], modality=list(NAMES))
    return folder


@pytest.fixture(scope="module")
def run(cohort, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fills_in")
    run_config("translation:pipeline", data=cohort / "gaps.json", output_dir=folder, spatial_dims=2, **SHORT)
    return folder


@pytest.fixture(scope="module")
def model(run):
    return monai_gen.load(run)


def csv(folder, headings):
    lines = [",".join(headings), *(",".join(file(p, name) or "" for name in NAMES) for p in HAS)]
    (folder / "cases.csv").write_text("\n".join(lines))
    return folder / "cases.csv"


def shorter(folder, **header):
    return listing(folder, "short.json", [{"image": [file(p, name) for name in HAS[p]]} for p in HAS], **header)


LAYOUTS = {
    "nulls": lambda folder: (folder / "gaps.json", {}),
    "shorter lists": lambda folder: (shorter(folder, modality=list(NAMES)), {}),
    "only file names": lambda folder: (shorter(folder), {}),
    "columns": lambda folder: (csv(folder, ["T1w", "FLAIR", "T1ce"]), {}),
    "pattern": lambda folder: (folder, {"image_pattern": "{patient}/{patient}_{contrast}.nii.gz"}),
    "blank channels": lambda folder: (
        listing(folder, "4d.json", [f"stacked/all/{p}.nii.gz" for p in HAS], modality=list(NAMES)),
        {},
    ),
}


def pairs_of(source, sources=None, targets=None, **options):
    return translation_pairs(read_data_list(source, by_contrast=True, **options), sources=sources, targets=targets)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_each_contrast_the_others_of_its_patient(layout, cohort, log):
    source, options = LAYOUTS[layout](cohort)
    found = {}
    for case in pairs_of(source, **options).cases:
        patient, name = case.name[:2], case.modality.removeprefix("mri_")
        assert np.array_equal(case.read_image().array[0], scan(patient, name).transpose(1, 0, 2)[::-1, ::-1])
        found[patient, name] = {own.modality.removeprefix("mri_") for own in case.contrasts}
    assert found == {(p, name): set(has) - {name} for p, has in HAS.items() for name in has if len(has) > 1}
    assert "are left out: p4" in log.text


def test_named_contrasts_and_source_columns_fix_the_direction(cohort):
    as_list = [{"image": file(p, "flair"), "source": [file(p, "t1"), file(p, "t1c")]} for p in HAS]
    for data in (
        pairs_of(cohort / "gaps.json", targets=["FLAIR"]),
        pairs_of(cohort / "gaps.json", sources=[0, "T1gd"]),
        pairs_of(csv(cohort, ["source_t1", "image", "source_image_t1c"]), modality="flair"),
        pairs_of(listing(cohort, "sources.json", as_list, modality="flair")),
    ):
        assert data.contrast_roles.sources == ("t1", "t1c") and len(data.contrast_roles.targets) == 1
        found = [(case.images[0].name, len(case.contrasts)) for case in data.cases]
        assert found == [("p0_flair.nii.gz", 2), ("p1_flair.nii.gz", 2), ("p2_flair.nii.gz", 1)]


def test_data_that_cannot_be_paired_is_refused_by_name(cohort, tmp_path):
    with pytest.raises(UserError, match="target_contrasts has 'flare'. Did you mean 'flair'"):
        pairs_of(cohort / "gaps.json", targets=["flare"])
    with pytest.raises(UserError, match="leaves none of t1, flair, t1c to read"):
        pairs_of(cohort / "gaps.json", targets=NAMES)
    joint = IntensityRule(channels=[{"name": name, "modality": "mri"} for name in NAMES])
    with pytest.raises(UserError, match="base_model encodes several contrasts together"):
        check_data(pairs_of(cohort / "gaps.json"), intensity=joint)
    a, b, c, d, e = (str(save_nifti(tmp_path / f"{name}.nii", scan("p0", "t1"))) for name in "abcde")
    for rows, header, message in (
        ([[a, b]], {"modality": NAMES}, "Entry 1 .* Write null for a missing one"),
        ([[a, b], [c, d, e]], {"modality": "MRI"}, "Nothing says which scans of c, a are the same contrast"),
        ([[a, b, c], [None] * 3], {"modality": NAMES}, "Entry 2 .* has none of its contrasts"),
        ([[a, b, None]], {"modality": NAMES}, "a_flair has the same voxels as t1 and as flair"),
    ):
        with pytest.raises(UserError, match=message):
            check_data(pairs_of(listing(tmp_path, "list.json", [{"image": row} for row in rows], **header)))


def test_the_bundles_check_takes_missing_contrasts_and_the_main_one_points_to_it(cohort, tmp_path):
    settings = SHORT | {"data": cohort / "gaps.json", "output_dir": tmp_path, "spatial_dims": 2}
    with pytest.raises(UserError, match="translation bundle, which has its own check.yaml"):
        run_config("check", **settings)
    run_config("translation:check", target_contrasts="flair", **settings)
    split = read_json(tmp_path / "records/split.json")
    assert sorted(split["training"] + split["validation"]) == ["p0", "p1", "p2"]
    assert not (tmp_path / "checkpoints").exists()


def test_nothing_of_a_target_reaches_its_inputs(tmp_path):
    """Phases of one acquisition in one file would otherwise share a scale."""

    def items(factor):
        phases = np.stack([scan("p0", "t1"), scan("p0", "flair") ** factor, scan("p0", "t1c")], -1)
        rows = [save_nifti(tmp_path / f"{factor}.nii", phases).name]
        pairs = pairs_of(listing(tmp_path, "list.json", rows, modality=["T1_pre", "T1_post1", "T1_post2"]))
        data = check_data(pairs, val_fraction=0)
        sources = PairedScans(tmp_path / "cache", data, modality="mri")
        patches = (Patch(data.train[0], (0, 0, 0), (8, 8, 4), np.random.default_rng(n)) for n in range(30))
        assert data.train[0].target.name == "T1_post1" and len(set(data.patients.values())) == 1
        return data.contrast_roles, torch.utils.data.default_collate([sources(patch, {}) for patch in patches])

    (roles, batch), (_, other) = items(1), items(2)
    assert all(torch.equal(batch[key], other[key]) for key in ("source", "region", "contrast"))
    shown = Counter(map(tuple, (~batch["region"]).flatten(2).any(2).tolist()))
    assert set(shown) == {(True, False, True), (True, False, False), (False, False, True)}
    assert shown.most_common(1)[0][0] == (True, False, True)

    conditioner = ScanConditioner("translation", 2, roles=roles)
    conditioner.connect(codec=lambda: Codec(small_autoencoder()))
    inputs = conditioner(batch)
    assert inputs["concat"].shape[1] == conditioner.channels
    assert torch.equal(conditioner(batch | {"source": batch["source"] + batch["region"]})["concat"], inputs["concat"])
    nothing = conditioner(batch | {"region": torch.ones_like(batch["region"])})
    assert torch.equal(conditioner.null(inputs)["concat"], nothing["concat"])


def test_one_model_completes_a_cohort_and_leaves_the_given_scans_unchanged(run, cohort, tmp_path):
    run_config("translation:generate", model_dir=run, scans=cohort / "gaps.json", output_dir=tmp_path)
    index = read_json(tmp_path / "dataset.json")
    assert list(index["channel_names"].values()) == list(NAMES) and "summaries" not in index
    for (patient, has), row in zip(HAS.items(), index["training"], strict=True):
        image = nib.load(tmp_path / row["image"])
        assert (row["name"], row["modality"], row["num_steps"]) == (f"{patient}_000", "mri", 1)
        assert np.allclose(image.affine, AFFINE)
        assert row["filled"] == [name for name in NAMES if name not in has]
        for name, values in zip(NAMES, np.moveaxis(image.get_fdata(), -1, 0), strict=True):
            assert np.array_equal(values, scan(patient, name)) == (name in has)
    with pytest.raises(UserError, match="p0_000, .* number of steps"):
        run_config(
            "translation:generate", model_dir=run, scans=cohort / "gaps.json", output_dir=tmp_path, num_samples=2
        )


def test_several_samples_are_draws_with_an_uncertainty(run, cohort, tmp_path):
    run_config("translation:generate", model_dir=run, scans=cohort / "p3", output_dir=tmp_path, num_samples=2)
    assert {row["num_steps"] for row in read_json(tmp_path / "dataset.json")["training"]} == {15}
    spread = nib.load(tmp_path / "uncertainty/p3.nii.gz").get_fdata()
    assert spread.any((0, 1, 2)).tolist() == [False, True, False]


def test_python_gives_one_result_however_the_contrasts_are_given(model, cohort, tmp_path):
    paths = {name: cohort / file("p0", name) for name in NAMES}
    expected = model.generate({"t1": paths["t1"], "t1c": paths["t1c"], "flair": None}).image[1]
    two = save_nifti(tmp_path / "p0.nii", np.stack([scan("p0", "t1c"), scan("p0", "t1")], -1), AFFINE)
    other_flair = nib.Nifti1Image(np.ones((3, 3, 3), np.float32).cumsum(0), np.eye(4))
    for given, settings in (
        ({"T1ce": nib.load(paths["t1c"]), "T1w": nib.load(paths["t1"])}, {}),
        (paths | {"flair": other_flair}, {}),
        (cohort / "p0", {}),
        (cohort / "stacked/all/p0.nii.gz", {}),
        (two, {"source_contrasts": ["t1c", "t1"]}),
    ):
        assert torch.equal(model.generate(given, target_contrasts="flair", **settings).image, expected[None])
    alone = model.generate(paths["t1"])
    assert alone.record["filled"] == ["flair", "t1c"] and not torch.equal(alone.image[1], expected)
    assert not torch.equal(alone.image[1], alone.image[2])
    assert torch.equal(model.dataset([{"t1": paths["t1"], "t1c": paths["t1c"]}])[0]["image"][1], expected)


def test_generation_refuses_what_it_cannot_read(model, cohort, quick_run, tmp_path):
    t1, unnamed = cohort / file("p0", "t1"), save_nifti(tmp_path / "x.nii", scan("p0", "flair"), AFFINE)
    far = save_nifti(tmp_path / "far.nii", scan("p0", "t1c"), nib.affines.from_matvec(np.eye(3), (900, 0, 0)))
    for given, settings, message in (
        ({"t1": t1, "t2": unnamed}, {}, "p0 has the contrast 't2', and the model knows only t1, flair, t1c"),
        ({"t2": unnamed}, {}, "x has the contrast 't2'"),
        (save_nifti(tmp_path / "x_T2w.nii", scan("p0", "t1")), {}, "x_T2w has the contrast 'T2w'"),
        (t1, {"target_contrasts": "t1"}, "p0_t1 has nothing to read"),
        (t1, {"target_contrasts": "dwi"}, "target_contrasts has 'dwi'"),
        (unnamed, {}, "Nothing says which of the contrasts .* the case x has"),
        ({"t1": t1, "t1c": far}, {}, "far.nii and .* cover different places"),
    ):
        with pytest.raises(UserError, match=message):
            model.generate(given, **settings)
    with pytest.raises(UserError, match="not trained on named contrasts. Unset target_contrasts"):
        monai_gen.load(quick_run).generate(target_contrasts="flair")


@pytest.mark.slow
@pytest.mark.parametrize("overlays", [(), ("translation:overlays/controlnet",)])
def test_a_volume_model_writes_two_contrasts_in_their_own_units(overlays, cohort, tmp_path):
    channels = ["t1", {"name": "SUV", "modality": "pet", "window": [0, 0.5]}, "t1c"]
    data = listing(cohort, "pet.json", read_json(cohort / "gaps.json")["training"], channels=channels)
    settings = {"data": data, "source_contrasts": "t1", "target_spacing": 2, "output_dir": tmp_path}
    run_config("translation:pipeline", *overlays, **settings, **SHORT)
    roles = ModelFolder.open(tmp_path).manifest.with_role("scan").roles
    assert (roles.sources, roles.targets) == (("t1",), ("SUV", "t1c"))
    assert len(read_json(tmp_path / "samples/dataset.json")["training"]) == 1
    sample = monai_gen.load(tmp_path).generate(save_nifti(tmp_path / "x.nii", scan("p0", "t1"), AFFINE))
    assert sample.image.shape == (2, *SHAPE) and np.allclose(sample.image.affine, AFFINE)
    assert sample.image[0].max() < 2 < sample.image[1].max()


@pytest.mark.slow
def test_a_model_learns_to_use_every_source_that_is_there(tmp_path):
    """The target is the sum of two independent sources, so either one explains half of its variance."""

    def row(patient):
        rng = np.random.default_rng(patient)
        a, b = np.kron(rng.random((2, 4, 4, 8)), np.ones((4, 4, 1))).astype(np.float32)
        scans = {"a": a, "b": b, "sum": a + b}
        return {name: str(save_nifti(tmp_path / f"{patient}_{name}.nii", x)) for name, x in scans.items()}

    data = listing(tmp_path, "list.json", [{"image": row(patient)} for patient in range(12)], modality="MRI")
    settings = {"latent_space": "voxels", "spatial_dims": 2, "unet_channels": [16, 16], "max_steps": 200}
    model = monai_gen.train("translation", data=data, output_dir=tmp_path / "run", **SHORT | settings)
    new = row(99)
    truth = nib.load(new["sum"]).get_fdata().ravel()
    both, *alone = (
        np.corrcoef(model.generate({name: new[name] for name in names}).image[2].ravel(), truth)[0, 1]
        for names in ("ab", "a", "b")
    )
    assert both > 0.9 and all(0.5 < own < 0.8 for own in alone), (both, alone)
