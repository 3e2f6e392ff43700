from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monai_gen.data.cases import Case
from monai_gen.errors import UserError
from monai_gen.nnunet.cases import CaseSet, Examined
from monai_gen.nnunet.folds import make_folds
from monai_gen.nnunet.generator import Generator
from monai_gen.nnunet.patients import trace_patients
from monai_gen.weights.manifest import CaseHashes


def real_case(name, *, mask=None, scan=None, label="own", **fields):
    file = Path(f"/data/{name}/mask.nii" if label == "own" else label) if label else None
    case = Case(name, (Path(f"/data/{name}.nii"),), file, fields=fields)
    return Examined(name, case, scan_digest=scan or name, masks=frozenset([mask or name] if label else []))


def sample(name, mask="edited", **record):
    return Examined(name, Case(name, fields=record), masks=frozenset([mask]))


def trained_on(*scans, **options):
    salted = CaseHashes(salt="salt")
    return Generator(CaseHashes(salt="salt", hashes=[salted.hash(scan) for scan in scans]), **options)


def folds_of(real, samples=(), group_by=None, **options):
    options.setdefault("generator", trained_on())
    real, samples = CaseSet(list(real)), CaseSet(list(samples))
    patients = trace_patients(real, samples, group_by=group_by)
    return make_folds(real, patients, **options), patients


# What is left of a sample's source in its record and its mask.
CLUES = {
    "the case's name": lambda item, _: {"case": item.name},
    "the mask file's name": lambda item, _: {"case": f"{item.name}_mask"},
    "the mask alone": lambda item, _: {"case": "renamed", "mask": min(item.masks)},
    "another case's name": lambda item, other: {"case": other.name, "mask": min(item.masks)},
    "the patient": lambda item, _: {"case": "renamed", "patient": item.case.fields["who"]},
    "the mask alone, from a library": lambda item, _: {"case": "sample", "mask": min(item.masks)},
    "a library": lambda item, _: {"case": "sample", "library_mask": "mask", "mask": min(item.masks)},
    "nothing": lambda *_: {"case": "renamed"},
}


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.integers(1, 4), min_size=2, max_size=12),
    drawn=st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.sampled_from(sorted(CLUES))), max_size=12),
    num_folds=st.none() | st.integers(2, 7),
    seed=st.integers(0, 9),
)
def test_no_fold_trains_on_anything_of_a_patient_that_it_validates_on(sizes, drawn, num_folds, seed):
    real = [real_case(f"c{n}x{scan}", who=f"p{n}") for n, size in enumerate(sizes) for scan in range(size)]
    who = {item.name: item.case.fields["who"] for item in real}
    sources = [(real[own % len(real)], real[other % len(real)], clue) for own, other, clue in drawn]
    samples = [sample(f"s{n}", **CLUES[clue](own, other)) for n, (own, other, clue) in enumerate(sources)]
    folds, patients = folds_of(real, samples, "who", num_folds=num_folds, seed=seed)

    assert len(folds) == min(num_folds or 5, len(sizes)) and all(fold.val for fold in folds)
    assert sorted(name for fold in folds for name in fold.val) == sorted(who)
    assert max(len(fold.val) for fold in folds) - min(len(fold.val) for fold in folds) <= max(sizes)
    assert [fold.val for fold in folds] == [f.val for f in folds_of(real, (), "who", num_folds=num_folds, seed=seed)[0]]
    for fold in folds:
        held_out = {who[name] for name in fold.val}
        assert set(fold.train) & set(who) == {name for name in who if who[name] not in held_out}
        for item, (own, other, clue) in zip(samples, sources, strict=True):
            name = patients.lineages[item.name].name
            suspects = {who[own.name], who[other.name if clue == "another case's name" else own.name]}
            assert (name in fold.train) == (clue != "nothing" and not suspects & held_out)
            assert own.name in name or clue in ("the patient", "nothing", "another case's name")


def test_samples_without_a_source_are_named_unless_they_never_had_one(log):
    real = [real_case(name) for name in "abc"]
    samples = [sample("foreign", case="elsewhere"), sample("drawn", case="sample", anatomy_sizes=[0.5])]
    for trust, expected in ((False, {"synthetic_drawn"}), (True, {"synthetic_drawn", "synthetic_foreign"})):
        log.text = ""
        assert all(
            set(fold.train) - set("abc") == expected for fold in folds_of(real, samples, trust_untraced=trust)[0]
        )
        assert "The source of 1 sample(s) is not in the data: synthetic_foreign." in log.text


def test_equal_masks_are_told_apart_by_name_or_else_all_count(log):
    real = [real_case(name, mask="empty") for name in "ab"]
    samples = [sample("one", "empty", case="a"), sample("any", "empty", case="mask"), sample("e", case="b_edited")]
    folds, _ = folds_of(real, samples)
    assert {fold.val[0]: fold.train for fold in folds} == {"a": ["b", "synthetic_b_e"], "b": ["a", "synthetic_a_one"]}
    assert "validation patient: synthetic_any" in log.text


def test_an_interpolated_sample_belongs_to_both_scans():
    samples = [sample(f"{name}_001", case=name, from_scan="reconstruction") for name in "abc"]
    folds, _ = folds_of(map(real_case, "abc"), samples)
    assert {fold.val[0]: fold.train[2:] for fold in folds}["b"] == ["synthetic_c_001"]


@pytest.mark.parametrize(
    "shared",
    [
        {"patient": 7},
        {"scan": "the same"},
        {"label": "/data/both.nii"},
    ],
)
def test_cases_of_one_patient_are_found_without_group_by(shared):
    folds, _ = folds_of([real_case("a", **shared), real_case("b", **shared), real_case("c")])
    assert sorted(fold.val for fold in folds) == [["a", "b"], ["c"]]
    with pytest.raises(UserError, match=r"\(a, b\) are of one patient"):
        folds_of([real_case("a", **shared), real_case("b", **shared), real_case("c", label=None)])


def test_the_datas_own_folds_are_kept_unless_they_divide_a_patient():
    real = [real_case(f"c{n}", fold=fold, who=n // 2) for n, fold in enumerate(["10", "2", "2.0", 0])]
    assert [fold.val for fold in folds_of(real)[0]] == [["c3"], ["c1", "c2"], ["c0"]]
    with pytest.raises(UserError, match="parts the patients 0, 1"):
        folds_of(real, group_by="who")
    assert sorted(fold.val for fold in folds_of(real, group_by="who", num_folds=2)[0]) == [["c0", "c1"], ["c2", "c3"]]


def test_the_datas_validation_cases_are_the_first_fold():
    folds, _ = folds_of([real_case(f"c{n}", held_out=n in (2, 3, 4, 5), patient=n // 2) for n in range(14)])
    assert folds[0].val == ["c2", "c3", "c4", "c5"] and sorted(len(fold.val) for fold in folds[1:]) == [2, 2, 2, 4]
    with pytest.raises(UserError, match=r"parts 1 patient\(s\): 1 \(training: c3; held out: c2\)"):
        folds_of([real_case(f"c{n}", held_out=n == 2, patient=n // 2) for n in range(14)])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seen=st.sets(st.integers(0, 15)),
    num_folds=st.none() | st.integers(2, 7),
    with_column=st.booleans(),
    seed=st.integers(0, 9),
)
def test_a_fold_trains_on_samples_only_if_their_generator_saw_none_of_its_patients(seen, num_folds, with_column, seed):
    real = [real_case(f"c{n}", patient=n // 2, **{"fold": n // 4} if with_column else {}) for n in range(16)]
    generator, drawn = trained_on(*(f"c{n}" for n in seen)), sample("drawn", from_patient="nothing")
    folds, _ = folds_of(real, [drawn], generator=generator, num_folds=num_folds, seed=seed)
    known = {n // 2 for n in seen}
    assert sorted(int(name[1:]) for fold in folds for name in fold.val) == list(range(16))
    for fold in folds:
        assert ("synthetic_drawn" in fold.train) == known.isdisjoint(int(name[1:]) // 2 for name in fold.val)
    assert "synthetic_drawn" in folds[0].train or len(known) == 8 or (with_column and not num_folds)


@pytest.mark.parametrize(
    ("generator", "validated"),
    [
        (Generator(), ""),
        (Generator(other_patients=True), "abc"),
        (trained_on("a", "another scan"), ""),
        (trained_on("a", "another scan", other_patients=True), "bc"),
        (trained_on("a in other channels", held_out={"a": False, "b": True}), "b"),
    ],
)
def test_a_generator_with_unknown_training_scans_may_have_seen_anyone(generator, validated):
    folds, _ = folds_of(map(real_case, "abc"), [sample("drawn", from_patient="nothing")], generator=generator)
    assert sorted(fold.val[0] for fold in folds if "synthetic_drawn" in fold.train) == list(validated)


def test_a_samples_name_is_never_a_real_ones():
    _, patients = folds_of([real_case("a"), real_case("Synthetic_a_000")], [sample("a_000", case="a")])
    assert patients.lineages["a_000"].name.startswith("synthetic_a_000_")
