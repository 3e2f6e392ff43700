"""Shared scales, zero backgrounds, Hounsfield units, and the tissue that lesions are put in."""

from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from monai_gen.data import Volume, check_data, read_data_list, read_image
from monai_gen.data.cases import Case
from monai_gen.data.hounsfield import why_not_hu
from monai_gen.data.intensity import Channel, IntensityRule
from monai_gen.data.tissue import has_zero_background, thinned
from monai_gen.data.training.scaling import starting_rule
from monai_gen.errors import UserError
from monai_gen.generation import Synthesizer
from monai_gen.generation.edits import Edit
from monai_gen.utils.files import write_json
from monai_gen.utils.modalities import modality_name
from tests.support import save_nifti, small_denoiser

RADIUS = np.linalg.norm(np.indices((24, 24, 24)) - 11.5, axis=0)
BRAIN, LESION = RADIUS < 9, RADIUS < 3


def noise(deviation, seed=0):
    return np.random.default_rng(seed).normal(0, deviation, RADIUS.shape).astype(np.float32)


def stripped(seed=0):
    scan = BRAIN * (400 + noise(20, seed))
    scan[11, 11, 6] = -100
    return scan


def checked(folder, scans, *, label=None, rule=None, **header):
    """Two cases. ``scans`` gives a case's scan, or its scans by name, for a seed."""
    rows = []
    for seed in range(2):
        own = scans(seed)
        named = own if isinstance(own, dict) else {"": own}
        files = {name: str(save_nifti(folder / f"{seed}-{n}.nii", x)) for n, (name, x) in enumerate(named.items())}
        rows.append({"image": files.get("", files)})
        if label is not None:
            rows[-1]["label"] = str(save_nifti(folder / f"{seed}-seg.nii", label.astype(np.uint8)))
    write_json(folder / "list.json", {"modality": "mri", "training": rows})
    return check_data(read_data_list(folder / "list.json", **header), intensity=rule, val_fraction=0)


def round_trip(data):
    case = data.train[0]
    return data.intensity.restore(data.network_input(case).array, case.modality)


def test_a_colour_keeps_its_hue(tmp_path):
    for seed in range(2):
        grey = np.random.default_rng(seed).uniform(100, 190, (16, 16, 1))
        Image.fromarray((grey * [1.3, 0.6, 0.15]).astype(np.uint8)).save(tmp_path / f"{seed}.png")
    data = check_data(read_data_list(tmp_path, modality="unknown", channels=[0, 1, 2]), spatial_dims=2)
    colour = round_trip(data).mean(axis=(1, 2, 3))
    np.testing.assert_allclose(colour / colour[0] * 1.3, [1.3, 0.6, 0.15], atol=0.01)


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        (["T1_pre", "T1_post1", "T1_post2"], [(0, 1, 2)]),
        (["pre-contrast", "arterial", "portal venous"], [(0, 1, 2)]),
        (["DCE 0", "T2", "DCE 1"], [(0, 2)]),
        (["red", "green", "blue"], [(0, 1, 2)]),
        (["t1n", "t1c", "t2f"], []),
        (["channel 0", "channel 1", "channel 2"], []),
    ],
)
def test_phases_keep_their_enhancement_and_contrasts_their_own_scale(names, groups, tmp_path):
    def phases(seed):
        return {name: stripped(seed).clip(0) * (1 + gain * LESION) for name, gain in zip(names, (0, 1.5, 1))}  # noqa: B905

    data = checked(tmp_path, phases)
    assert list(data.intensity.shared_scale) == groups
    first, _, last = round_trip(data)[:, LESION].mean(axis=1)
    assert last / first == pytest.approx(2 if groups else 1, abs=0.1)


@pytest.mark.parametrize(("factor", "groups"), [(3, ((0, 1),)), (1e-3, ())])
def test_the_volumes_of_one_file_share_a_scale_unless_their_units_differ(factor, groups, tmp_path):
    data = checked(tmp_path, lambda seed: stripped(seed)[..., None] * [1, factor], channels=[0, 1])
    assert data.intensity.shared_scale == groups


def test_an_edit_gets_back_the_units_of_shared_channels():
    rule, scan = IntensityRule(shared_scale=((0, 1),)), np.stack([stripped(), 3 * stripped(1)])
    low, high = rule.bounds(scan, "mri")
    np.testing.assert_allclose(rule.normalize(scan, "mri") * (high - low) + low, scan, atol=1e-3)


def test_the_names_of_contrasts():
    names = ["t1n", "t1c", "t2w", "t2f", "T2-FLAIR", "PDw"]
    assert [modality_name(name)[4:] for name in names] == ["t1", "t1c", "t2", "flair", "flair", "pd"]


def test_a_run_that_has_begun_and_a_base_model_keep_their_scaling(tmp_path):
    def phases(seed):
        return {"pre": stripped(seed), "post": 2 * stripped(seed)}

    def rule(base=None, recorded=None):
        return checked(tmp_path, phases, rule=starting_rule(IntensityRule(), base=base, recorded=recorded)).intensity

    new = rule()
    assert (new.shared_scale, new.zero_background) == (((0, 1),), ("mri",))
    assert rule(recorded=new.model_dump(mode="json")) == new
    old = IntensityRule(channels=new.channels)
    assert set(old.model_dump()) == {"ct_window", "mr_percentiles", "channels"}
    assert rule(recorded=old.model_dump(mode="json")) == old
    assert rule(base=old) == old.model_copy(update={"zero_background": ("mri",)})


def test_a_run_goes_on_with_contrasts_that_were_not_known_when_it_began(tmp_path):
    old = IntensityRule(channels=(Channel(name="t1n", modality="mri"), Channel(name="t2w", modality="mri_t2")))
    rule = starting_rule(IntensityRule(), base=None, recorded=old.model_dump(mode="json"))
    assert checked(tmp_path, lambda seed: {"t1n": stripped(seed), "t2w": stripped(seed)}, rule=rule).intensity == old


def test_whole_heads_lose_the_zero_background_of_their_base_model(tmp_path):
    base = IntensityRule(zero_background=("mri",), labels_cover_tissue=("mri",))
    rule = starting_rule(IntensityRule(), base=base, recorded=None)
    data = checked(tmp_path, lambda seed: (stripped(seed) + noise(10, seed + 5)).clip(0), label=BRAIN, rule=rule)
    assert data.intensity == IntensityRule()


class NoisyDecoder(SimpleNamespace):
    """Gives a scan back with the faint haze that a trained decoder leaves."""

    spatial_dims, factor = 3, 2

    def decode(self, latent):
        return torch.from_numpy(self.scan + 0.03 + noise(0.01, 9))[None]


def sample_of(scan, rule, label, given=None):
    synthesizer = Synthesizer(
        denoiser=small_denoiser(control=True), codec=NoisyDecoder(scan=scan), inferer=None, intensity=rule
    )
    synthesizer._latent = lambda batch, start: start
    mask = Volume(label[None].astype(np.uint8), np.eye(4)) if given is None else given.mask
    return synthesizer(mask, modality="mri", noise=[0], given=given).array[0]


@pytest.mark.parametrize("label", [LESION, BRAIN], ids=["a lesion", "all tissue"])
def test_a_zero_background_stays_zero(label, tmp_path):
    data = checked(tmp_path, stripped, label=label)
    scan = data.network_input(data.train[0]).array
    assert not scan[0, ~BRAIN].any()
    if label is BRAIN:
        scan[0, :3] = 1  # The mask decides, whatever the networks draw.
    assert np.array_equal(sample_of(scan, data.intensity, label) != 0, BRAIN)
    assert sample_of(scan, IntensityRule(), label)[~BRAIN].mean() > 20


def test_an_edit_leaves_the_zero_background(tmp_path):
    case, rule = Case("a", (save_nifti(tmp_path / "a.nii", stripped()),), modality="mri"), IntensityRule()
    given = Edit(lesions=[1], radius_mm=(7, 8))(case, rule, np.random.default_rng(0))
    assert given.region[0][~BRAIN].any()
    scan = np.ones((1, *RADIUS.shape), np.float32)
    assert np.array_equal(sample_of(scan, IntensityRule(zero_background=("mri",)), None, given) != 0, BRAIN)


CT = np.where(BRAIN, np.where(LESION, 600, np.where(RADIUS < 7, 40, -100)), -1000) + noise(10)
CORNERS = RADIUS > 15


def windowed(ct, low, high):
    return ((ct.clip(low, high) - low) / (high - low) * 255).round()


def sound_forms(ct, outside):
    yield from (np.where(outside, padding, ct) for padding in (-1500, -2000, -2048, -3024))
    yield from (ct, ct.clip(-175, 250), ct.clip(-1000, 1000), ct.clip(-500, None))


def unsound_forms(ct, outside):
    yield from (ct + offset for offset in (-32768, -1024, -500, 500, 1000, 1024, 2048, 32768))
    yield from (np.where(outside, padding, ct + offset) for padding, offset in ((-2000, 1024), (0, 32768)))
    yield from (windowed(ct, *window) for window in ((-160, 240), (-1024, 3071), (-1200, 600)))
    yield from (windowed(ct, -160, 240) * 257, windowed(ct, -1000, 1000) / 255, (ct - ct.mean()) / ct.std())


def test_ct_that_is_not_in_hu_is_told_from_ct_that_is():
    crops = [60 + noise(8), 32 + noise(3).round(), np.where(LESION, 30, -850) + noise(40), 300 + noise(90)]
    assert [why_not_hu(ct) for ct in (*sound_forms(CT, CORNERS), *crops)] == [None] * 12
    assert [n for n, ct in enumerate([*unsound_forms(CT, CORNERS), 1084 + noise(8)]) if not why_not_hu(ct)] == []
    with pytest.raises(UserError, match="not in HU. Its water seems to lie near 2000 .* Subtract"):
        IntensityRule().normalize(CT[None] + 2048, "ct")


def test_rescaled_ct_is_refused():
    ct = np.where(BRAIN, 100, -1000) + noise(8)
    assert why_not_hu(ct) is None and all(map(why_not_hu, [ct * 10, (ct + 1024) * 3, (ct + 1000) / 5]))


@pytest.mark.slow
def test_real_ct_is_in_hu_until_it_is_changed(real_data):
    for path in [*real_data.glob("sarcoma/*/CT_image.nii.gz"), real_data / "abdomen/ct.nii.gz"]:
        ct = thinned(read_image(path).array[0])
        x, y = np.meshgrid(*(np.linspace(-1, 1, size) for size in ct.shape[:2]), indexing="ij")
        outside = (np.hypot(x, y) > 1)[..., None]
        assert not any(map(why_not_hu, sound_forms(ct, outside))), path
        assert [n for n, own in enumerate(unsound_forms(ct, outside)) if not why_not_hu(own)] == [], path


@pytest.mark.slow
def test_of_real_scans_only_the_skull_stripped_have_a_zero_background(real_data):
    for pattern, expected in {
        "ms/*/[TF]*": True,
        "sarcoma/*/MR_T1_image*": False,
        "acdc/im*/patient00*": False,
    }.items():
        assert {has_zero_background(thinned(read_image(path).array)) for path in real_data.glob(pattern)} == {expected}


TABLE = np.indices(RADIUS.shape)[1] < 2


@pytest.mark.parametrize(
    ("modality", "scan"),
    [
        ("mri", stripped()),
        ("mri", (stripped() + 100) / 500),
        ("mri", BRAIN * noise(1)),
        ("mri", stripped() + np.abs(noise(8, 1))),
        ("ct", np.where(TABLE, 200, CT)),
    ],
    ids=["negative voxels", "from 0 to 1", "standardised", "noisy air", "a table"],
)
def test_inserted_lesions_lie_inside_tissue(modality, scan, tmp_path):
    path = save_nifti(tmp_path / "a.nii", scan.astype(np.float32), np.diag([3.0, 3, 3, 1]))
    for seed in range(8):
        given = Edit(lesions=[1], radius_mm=(3, 4))(
            Case("a", (path,), modality=modality), IntensityRule(), np.random.default_rng(seed)
        )
        assert given.mask.array.any() and not given.mask.array[0][~BRAIN].any()


def test_a_drawn_lesion_outside_the_tissue_is_refused(tmp_path):
    drawn = {"lesion_mask": str(save_nifti(tmp_path / "drawn.nii", CORNERS.astype(np.uint8)))}
    case = Case("a", (save_nifti(tmp_path / "a.nii", stripped()),), modality="mri", fields=drawn)
    with pytest.raises(UserError, match="0% of .*drawn.nii lies in the tissue"):
        Edit(lesions=[1])(case, IntensityRule(), np.random.default_rng(0))


@pytest.mark.slow
def test_lesions_lie_inside_a_real_brain(real_data):
    path = real_data / "ms/patient07/T1.nii.gz"
    for seed in range(3):
        given = Edit(lesions=[1])(Case("a", (path,), modality="mri"), IntensityRule(), np.random.default_rng(seed))
        assert (nib.load(path).get_fdata()[given.mask.array[0] > 0] != 0).mean() > 0.99


def test_ct_that_is_marked_as_mr_is_refused_unless_a_run_has_begun_with_it(tmp_path, log):
    ct = np.full((12, 12, 6), -1000.0)
    ct[2:10, 2:10], ct[5:7, 5:7] = 40, 700
    listed = read_data_list(save_nifti(tmp_path / "a.nii", ct), modality="mri_t1")
    with pytest.raises(UserError, match="marked as MR.*a.nii"):
        check_data(listed)
    write_json(tmp_path / "run/records/data.json", {"cases": {"a": ["train", "", {}]}})
    write_json(tmp_path / "run/model/manifest.json", {})
    assert check_data(listed, run_dir=tmp_path / "run").train and "marked as MR" in log.text
