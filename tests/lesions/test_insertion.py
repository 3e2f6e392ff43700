"""What is learnt from made-up hearts, whose lesions' true shapes, places and contrasts are known."""

import numpy as np
import pytest
from pydantic import ValidationError
from scipy import ndimage

from monai_gen.errors import UserError
from monai_gen.lesions.hosts import Site
from monai_gen.lesions.insertion import Inserter
from monai_gen.lesions.learning import learn_profile
from monai_gen.lesions.profile import LesionProfile, Spread

CAVITY, WALL, SCAR, CORE = 1, 2, 3, 4
LESIONS = [SCAR, CORE]
# In two channels, for each label.
LEVELS = np.array([[60, 200, 100, 160, 90], [60, 100, 200, 120, 120]], np.float32)


def heart(seed, *, ill=True, labelled=True):
    """A ring around a cavity. Its scar lines the inside of a sector, and has a dark core."""
    rng = np.random.default_rng(seed)
    x, y, z = np.indices((44, 44, 5)) - np.reshape((21.5, 21.5, 2), (3, 1, 1, 1))
    radius, angle = np.hypot(x, y), abs(np.angle((x + 1j * y) * np.exp(2j * np.pi * rng.random())))
    label = np.select([radius < 9, radius < 18], [CAVITY, WALL]).astype(np.uint8)
    if ill:
        label[(label == WALL) & (radius < 14.5) & (angle < rng.uniform(0.8, 1.1)) & (abs(z) < 2)] = SCAR
        label[(label == SCAR) & (abs(radius - 11.7) < 1.2) & (angle < 0.4)] = CORE
    image = ndimage.gaussian_filter(LEVELS[:, label], (0, 0.7, 0.7, 0)) + rng.normal(0, 3, (2, *label.shape))
    label = label if labelled else label * (label >= SCAR)
    return Site(image.astype(np.float32), label, np.array([1.5, 1.5, 8]), [False] * 2, LESIONS)


def learnt(sites, spatial_dims=3):
    return learn_profile(lambda: [(str(n), site) for n, site in enumerate(sites)], len(sites), spatial_dims)


@pytest.fixture(scope="module")
def profile():
    return learnt([heart(seed) for seed in range(4)])


def drawn(profile, seeds, site=None, **options):
    site, inserter = site or heart(9, ill=False), Inserter(profile, options.pop("labels", LESIONS), **options)
    return [inserter(site, np.random.default_rng(seed)) for seed in range(seeds)]


@pytest.fixture(scope="module")
def insertions(profile):
    return drawn(profile, 20)


def test_new_lesions_lie_as_the_real_ones_do(insertions):
    healthy = heart(9, ill=False).label
    from_cavity = ndimage.distance_transform_edt(healthy != CAVITY)
    lesions = [own.label >= SCAR for own in insertions]
    assert all((healthy[own] == WALL).all() for own in lesions)
    real = from_cavity[heart(0).label >= SCAR].mean()
    new = np.mean([from_cavity[own].mean() for own in lesions])
    assert abs(new - real) < 0.4 * (from_cavity[healthy == WALL].mean() - real)
    cores = [own.label for own in insertions if CORE in own.label]
    touched = np.concatenate(
        [own[ndimage.binary_dilation(own == CORE, np.ones((3, 3, 1))) & (own != CORE)] for own in cores]
    )
    assert len(cores) == 20 and (touched == SCAR).mean() > 0.8


def test_new_lesions_vary_around_and_beyond_the_real_ones(insertions):
    real, sizes = (
        [(heart(seed).label >= SCAR).sum() for seed in range(4)],
        [(x.label >= SCAR).sum() for x in insertions],
    )
    assert min(sizes) < min(real) and max(sizes) > max(real) and 0.7 < np.median(sizes) / np.median(real) < 1.4
    assert np.any([own.label >= SCAR for own in insertions], 0)[heart(9, ill=False).label == WALL].mean() > 0.6


def test_each_label_has_its_real_intensity_in_each_channel(insertions):
    for label in LESIONS:
        real = np.mean([(site := heart(seed)).image[:, site.label == label].mean(1) for seed in range(4)], 0)
        new = np.mean([own.image[:, own.label == label].mean(1) for own in insertions], 0)
        assert np.allclose(new, real, atol=13)


def test_nothing_changes_beyond_three_voxels_in_the_lesions_slices(insertions):
    before = heart(9, ill=False)
    for own in insertions:
        far = ndimage.distance_transform_edt(own.label < SCAR, (1, 1, 99)) > 3
        assert not own.region[far].any() and np.array_equal(own.image[:, ~own.region], before.image[:, ~own.region])
        assert np.array_equal(own.label[own.label < SCAR], before.label[own.label < SCAR])


def test_contrast_texture_size_and_number_can_be_asked_for(profile):
    def scar(**options):
        (own,) = drawn(profile, 1, labels=[SCAR], radius_mm=(14, 14), **options)
        assert CORE not in own.label and own.volumes[0] == pytest.approx(4.19 * 14**3, rel=0.15)
        return own.image[0][ndimage.binary_erosion(own.label == SCAR, np.ones((3, 3, 1)))] - LEVELS[0, WALL]

    usual, faint = (scar(contrast=(factor, factor), texture=(0, 0)) for factor in (1, 0.5))
    assert usual.mean() == pytest.approx(60, abs=8) and faint.mean() == pytest.approx(30, abs=5)
    assert scar(contrast=(1, 1), texture=(8, 8)).std() > 1.5 * usual.std()
    (several,) = drawn(profile, 1, count=(3, 3), radius_mm=(5, 5))
    assert ndimage.label(several.label >= SCAR, np.ones((3, 3, 3)))[1] == 3


def test_the_scans_scale_does_not_matter_and_its_own_lesion_stays(profile):
    site = heart(7)
    brighter = Site(1000 * site.image, site.label, site.spacing, site.is_ct, LESIONS)
    (first,), (second,) = drawn(profile, 1, site), drawn(profile, 1, brighter)
    assert np.allclose(1000 * first.image, second.image, rtol=1e-3)
    assert np.array_equal(first.label[site.label >= SCAR], site.label[site.label >= SCAR]) and first.volumes


def test_an_invisible_lesion_is_drawn_again(profile):
    (kind,) = profile.kinds
    either_way = [Spread(mean=0, deviation=abs(own.mean) / 2) for own in kind.look.contrast]
    look = kind.look.model_copy(update={"contrast": either_way})
    wide = LesionProfile(kinds=[kind.model_copy(update={"look": look, "layers": []})])
    for own in drawn(wide, 10, labels=[SCAR]):
        assert np.linalg.norm(own.image[:, own.label == SCAR].mean(1) - LEVELS[:, WALL]) > 20 and not own.faults


def test_a_lesion_that_merges_with_something_like_it_is_a_fault(profile):
    site, mask = heart(9, ill=False), np.zeros((44, 44, 5), bool)
    mask[33:37, 19:25, 2] = True
    inserter = Inserter(profile, [SCAR], contrast=(1, 1))
    assert not inserter(site, np.random.default_rng(0), mask).faults
    site.image[:, 32:39, 25:29, 2] = LEVELS[:, SCAR, None, None]
    assert inserter(site, np.random.default_rng(0), mask).faults


def test_without_organ_labels_the_host_is_found_by_its_intensities():
    profile = learnt([heart(seed, labelled=False) for seed in range(4)])
    wall = ndimage.binary_dilation(heart(9, ill=False).label == WALL)
    shares = [wall[own.label > 0].mean() for own in drawn(profile, 5, heart(9, ill=False, labelled=False))]
    assert not profile.kinds[0].hosts and min(shares) > 0.9 > 2 * wall.mean() - 0.2


def test_a_lesion_in_ct_keeps_its_hu_in_any_host():
    def ct(level, ill=True):
        site = heart(abs(level), ill=ill)
        label = np.minimum(site.label, SCAR)
        image = np.array([-1000, 200, level, 50], np.float32)[label] + site.image[:1] % 5
        return Site(image, label, site.spacing, [True], [SCAR])

    profile = learnt([ct(level) for level in (-100, -80, 120, 140)])
    for level in (-90, 130):
        (own,) = drawn(profile, 1, ct(level, ill=False), labels=[SCAR], contrast=(1, 1), radius_mm=(14, 14))
        assert np.median(own.image[0][own.label == SCAR]) == pytest.approx(50, abs=30)


def test_a_picture_gets_a_lesion():
    def picture(site):
        return Site(site.image[..., 2:3], site.label[..., 2:3], np.ones(3), site.is_ct, LESIONS, 2)

    profile = learnt([picture(heart(seed)) for seed in range(3)], 2)
    (own,) = drawn(profile, 1, picture(heart(9, ill=False)), radius_mm=(4, 4))
    assert (own.label >= SCAR).sum() == pytest.approx(np.pi * 16, rel=0.15)


def test_a_scan_that_does_not_fit_and_a_damaged_profile_are_refused(profile):
    site = heart(9, ill=False)
    for image, label, message in (
        (site.image[:1], site.label, "2 contrast"),
        (site.image, site.label % 2, "host_labels"),
    ):
        with pytest.raises(UserError, match=message):
            drawn(profile, 1, Site(image, label, site.spacing, site.is_ct, LESIONS))
    stored = profile.model_dump()
    stored["kinds"][0]["look"]["grain"].pop()
    with pytest.raises(ValidationError, match="number of channels"):
        LesionProfile.model_validate(stored)
