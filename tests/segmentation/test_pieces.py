import numpy as np
import pytest

from monai_gen.data import Volume, check_data
from monai_gen.data.cases import Case, DataList
from monai_gen.data.io.formats import write_volume
from monai_gen.segmentation.pieces import are_joined, keep_joined_pieces, one_piece_labels


def row(text):
    return np.array([int(sign) for sign in text], np.uint8).reshape(-1, 1, 1)


def labelled(texts, folder):
    cases = []
    for number, text in enumerate(texts):
        label = np.tile(row(text), (1, 1, 8, 8))
        write_volume(image := folder / f"a{number}.nii.gz", Volume(np.float32((100.0 + number) * label), np.eye(4)))
        write_volume(mask := folder / f"b{number}.nii.gz", Volume(label, np.eye(4)))
        cases.append(Case(f"a{number}", (image,), mask, modality="mri"))
    return check_data(DataList(cases), val_fraction=0)


@pytest.mark.parametrize(
    ("text", "first", "kept"),
    [("11111111001122003", 1, "00000000001122003"), ("11112222001122003", 0.9, "00000000001122003"),
     ("11112222001122003", 1, "11112222000000003"), ("00000000000000003", 1, "00000000000000003")],
)  # fmt: skip
def test_a_large_piece_loses_if_it_lacks_a_label_or_is_unsure(text, first, kept):
    found, probability = row(text), np.ones((17, 1, 1))
    probability[:8] = first
    keep_joined_pieces(found, [1, 2], probability)
    assert np.array_equal(found, row(kept))


def test_of_a_joined_labels_pieces_the_one_stays_that_touches_the_others_most():
    found = np.zeros((12, 6, 1), np.uint8)
    found[0], found[1], found[2, 0], found[3:] = 1, 2, 1, 1
    keep_joined_pieces(found, [1, 2], np.ones(found.shape))
    assert found[0].all() and found[1].all() and not found[2:].any()


def test_a_false_piece_gains_nothing_by_touching_another_labels_false_piece():
    found = np.zeros((12, 9, 1), np.uint8)
    found[0, :5], found[1:6], found[6:9, :3], found[9, :5], found[10, :5] = 1, 2, 1, 1, 2
    keep_joined_pieces(found, [1, 2], np.ones(found.shape))
    assert found[0, :5].all() and found[1:6].all() and not found[6:].any()


@pytest.mark.parametrize(
    ("text", "whole", "joined"),
    [("01122030", [1, 2, 3], False), ("01122330", [1, 2, 3], True), ("31122030", [1, 2], True)],
)
def test_the_labelled_scans_say_what_is_one_piece(text, whole, joined, tmp_path):
    data = labelled([text], tmp_path)
    assert one_piece_labels(data) == whole and are_joined(data, whole) == joined


@pytest.mark.parametrize(("odd", "whole"), [(1, [1, 2]), (2, [1])])
def test_one_scan_in_twenty_may_have_a_stray_piece(odd, whole, tmp_path):
    data = labelled(["01122020"] * odd + ["01122200"] * (20 - odd), tmp_path)
    assert one_piece_labels(data) == whole and are_joined(data, [1, 2]) == (odd == 1)
