"""A mask model's parts that are not learnt: the code, the facts of a mask, and the population of cases."""

import numpy as np
import pytest
import torch

from monai_gen.data.labels.anatomy import mask_facts, norms_of, oddness
from monai_gen.data.labels.mask_code import MaskCode
from monai_gen.data.training.population import Population, Traits
from monai_gen.data.volume import Volume
from monai_gen.metrics.anatomy import compare_masks

THICK = (1, 1, 10)


def rings(radius=20.0, wall=2.0, slices=5):
    """A cavity, 7, in a thin wall, 2, which moves from slice to slice."""
    x, y, z = np.mgrid[:64, :64, :slices]
    distance = np.hypot(x - 28 - 4 * (z % 2), y - 32)
    return np.select([distance < radius, distance < radius + wall], [7, 2]).astype(np.uint8)


def round_trip(label, spacing, voxels, warp=0.0):
    norms = norms_of([mask_facts(label, spacing)])
    code = MaskCode.fit(np.unique(label).tolist(), norms, label.shape, spacing, voxels=voxels, multiple=4)
    return code, code.decode(code.encode(torch.from_numpy(label), warp, torch.Generator().manual_seed(0)), label.shape)


@pytest.mark.parametrize("slices", [1, 5])
def test_a_wall_thinner_than_the_codes_voxels_stays_closed_and_slices_stay_apart(slices):
    code, decoded = round_trip(label := rings(slices=slices), THICK, 16 * 16 * slices)
    assert code.size == ((16, 16, 8) if slices > 1 else (16, 16))
    assert (decoded == label).mean() > 0.97
    assert mask_facts(decoded, THICK)["contact", 7, 2] == 1


def test_a_hundred_labels_come_back_from_few_channels():
    label = np.pad(np.arange(1, 101, dtype=np.int16).reshape(4, 5, 5).repeat(8, 0).repeat(8, 1).repeat(8, 2) * 3, 4)
    code, decoded = round_trip(label, (1, 1, 1), 20**3)
    assert code.channels == 14 and (decoded == label).mean() > 0.9
    assert np.array_equal(np.unique(decoded), np.unique(label))


def test_a_warp_bends_a_mask_a_little():
    plain, bent = (round_trip(rings(), THICK, 5000, warp)[1] for warp in (0, 1))
    assert 0.8 < (plain == bent).mean() < 0.98


def test_a_broken_wall_or_another_piece_is_odd():
    norms = norms_of(mask_facts(rings(radius), THICK) for radius in range(14, 24, 2))
    broken, doubled = rings(), rings()
    broken[:, :16] = 0
    doubled[:3, :3] = 2
    assert [oddness(mask_facts(own, THICK), norms) > 0 for own in (rings(17), broken, doubled)] == [False, True, True]


def test_compared_masks_give_means_and_nothing_of_a_rare_label():
    def cubes(side, gap, rare=0):
        label = np.zeros((1, 20, 12, 12), np.uint8)
        label[0, 1 : 1 + side, 1 : 1 + side, 1 : 1 + side] = 1
        label[0, 1 + side + gap, 1:11, 1:11] = 2
        label[0, -1, -1, -1] = rare
        return Volume(label, np.diag([10.0, 10, 10, 1]))

    real = [cubes(2, 0, rare=3), *[cubes(2, 0)] * 2, *[cubes(4, 0)] * 3]
    figures = {row.title: row[2:] for row in compare_masks(real, [cubes(3, 1)], {1: "core", 2: "lid", 3: "rare"})}
    assert figures["Volume of core, in mL"] == (36, 28, 27, 0) and figures["Pieces of lid"] == (1, 0, 1, 0)
    assert figures["Share of core's surface against lid"] == pytest.approx((1 / 6, 0, 0, 0), abs=1e-4)
    assert figures["Share of masks with lid"] == (1, 0, 1, 0) and not any("rare" in title for title in figures)


@pytest.fixture(scope="module")
def cohort():
    """Class b has the large organs, which have large boxes. Only the first patient is of class z, and is 140."""
    generator, cases = np.random.default_rng(0), []
    for number in range(100):
        size = (number * 37 % 100 + 0.5) / 100
        kind = "z" if number == 0 else "b" if size > 0.67 else generator.choice(["a", "c"])
        values = {"kind": kind, "age": str(generator.integers(40, 80) if number else 140), "grade": str(number % 2)}
        height = generator.uniform(50, 90)
        cases.append(
            Traits([size, -1 if number % 4 else 0.5], values, [20 + 20 * size, 10, height], [64, 64, height], [0.5] * 3)
        )
    return cases, Population.fit(cases, list(map(str, range(100))))


def test_new_cases_follow_the_cohort_and_repeat_no_patient(cohort):
    cases, population = cohort
    stored = population.model_dump_json()
    population = Population.model_validate_json(stored)
    drawn = [population.draw(np.random.default_rng(seed), {}, {}) for seed in range(150)]
    ages, sizes = np.array([[float(case.covariates["age"]), case.sizes[0]] for case in drawn]).T
    is_b = np.array([case.covariates["kind"] == "b" for case in drawn])
    assert '"z"' not in stored and ages.max() < 125 and abs(ages.mean() - 60) < 4
    assert not {float(case.covariates["age"]) for case in cases} & set(ages)
    assert {case.covariates["grade"] for case in drawn} == {"0", "1"}
    assert 0.2 < is_b.mean() < 0.45 and sizes[is_b].mean() > 0.7 and sizes[~is_b].mean() < 0.45
    assert 0.6 < np.mean([case.sizes[1] == -1 for case in drawn]) < 0.9
    assert np.corrcoef(sizes, [case.box[0] for case in drawn])[0, 1] > 0.9
    assert all(case.field[0] == pytest.approx(64) and case.box[2] == case.field[2] for case in drawn)
    assert not {case.field[2] for case in cases} & {case.field[2] for case in drawn}


def test_what_is_asked_for_decides_the_rest(cohort):
    def mean_box(sizes, covariates):
        return np.mean([cohort[1].draw(np.random.default_rng(n), sizes, covariates).box[0] for n in range(20)])

    assert mean_box({0: 0.1}, {}) == pytest.approx(22, abs=1.5) and mean_box({0: 0.9}, {}) == pytest.approx(38, abs=1.5)
    assert mean_box({}, {"kind": "B"}) > mean_box({}, {"kind": "c"}) + 6
    assert cohort[1].draw(np.random.default_rng(0), {}, {"kind": "z"}).covariates["kind"] == "z"


def test_the_scans_of_a_few_patients_give_no_covariate(cohort):
    population = Population.fit(cohort[0], [str(number % 4) for number in range(100)])
    assert not population.covariates and not np.size(population.loadings)
