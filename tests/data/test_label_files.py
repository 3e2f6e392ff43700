import numpy as np
import pytest
from scipy import spatial

from monai_gen.data import check_data, read_data_list
from monai_gen.data.cases import Case, matched_to
from monai_gen.data.labels.polygons import filled_polygons
from monai_gen.errors import UserError
from tests.data.label_files import (
    AXIAL,
    OBLIQUE,
    SHAPE,
    ct,
    dicom_seg,
    in_ras,
    label_of,
    listed,
    nifti,
    organs,
    painted,
    rtstruct,
    series,
    slicer,
)

IDS = {"liver": 1, "spleen": 2, "tumour": 3}
NAMES = {value: name for name, value in IDS.items()}
FILES = {name: f"p1/seg/{name}.nii" for name in IDS}


@pytest.fixture
def by_organ(tmp_path):
    nifti(tmp_path / "p1/ct.nii", ct())
    for name, mask in organs().items():
        nifti(tmp_path / FILES[name], mask * 255)
    return tmp_path


def one_case(source, **options):
    data_list = read_data_list(source, **options)
    assert not data_list.problems
    (case,) = data_list.cases
    return case, data_list.label_names


@pytest.mark.parametrize(
    "cells",
    [
        {"label": "p1/seg"},
        {"label": list(FILES.values())},
        {"label": FILES},
        {"masks": FILES},
        {f"label_{name}": path for name, path in FILES.items()},
        {f"{name} mask": path for name, path in FILES.items()},
        None,
    ],
)
def test_a_mask_for_each_organ(cells, by_organ):
    source = listed(by_organ, [{"image": "p1/ct.nii"} | cells]) if cells else by_organ
    case, names = one_case(source)
    assert names == NAMES and np.array_equal(label_of(case), in_ras(painted(IDS)))
    assert set(case.files) >= {by_organ / path for path in FILES.values()}
    mask = one_case(source, masks_only=True)[0].read_mask()
    assert np.array_equal(mask.array[0], painted(IDS)) and np.allclose(mask.affine, AXIAL)


def test_organs_keep_their_ids_where_a_case_lacks_one_or_crops_it(tmp_path):
    for name, mask in organs().items():
        nifti(tmp_path / f"labels/b/b_{name}_mask.nii", mask)
    corner = AXIAL.copy()
    corner[:, 3] = AXIAL @ [10, 4, 3, 1]
    nifti(tmp_path / "labels/a/spleen.nii", organs()["spleen"])
    nifti(tmp_path / "labels/a/Tumor.nii", organs()["tumour"][10:14, 4:9, 3:7], corner)
    for name in "ab":
        nifti(tmp_path / f"images/{name}.nii", ct())
    data_list = read_data_list(tmp_path)
    assert data_list.label_names == {1: "Tumor", 2: "spleen", 3: "liver"}
    assert np.array_equal(label_of(data_list.cases[0]), in_ras(painted({"tumour": 1, "spleen": 2})))
    assert np.array_equal(label_of(data_list.cases[1]), in_ras(painted({"liver": 3, "spleen": 2, "tumour": 1})))


def test_overlaps_follow_the_stated_order(by_organ, log):
    row = {"image": "p1/ct.nii", "label": {name: FILES[name] for name in ("tumour", "liver")}}
    case, _ = one_case(listed(by_organ, [row]))
    assert np.array_equal(label_of(case), in_ras(painted({"liver": 2, "tumour": 1})))
    case, _ = one_case(listed(by_organ, {"label_order": ["Tumor"], "training": [row]}))
    assert np.array_equal(label_of(case), in_ras(painted({"liver": 2, "tumour": 1})))
    case, _ = one_case(by_organ, label_order=["tumour", "liver"])
    assert np.array_equal(label_of(case), in_ras(painted({"spleen": 2, "liver": 1})))
    assert "cover all of tumour" in log.text
    case, names = one_case(by_organ, drop_labels=["liver"])
    assert names == {1: "spleen", 2: "tumour"}
    assert np.array_equal(label_of(case), in_ras(painted({"spleen": 1, "tumour": 2})))
    with pytest.raises(UserError, match="label_order has 'livre'.*'liver'"):
        read_data_list(by_organ, label_order=["livre"])


def test_a_label_map_among_organs_is_refused(by_organ):
    nifti(by_organ / "p1/seg/all.nii", painted(IDS))
    with pytest.raises(UserError, match="all.nii is taken as the mask of 'all', but has the values 1, 2, 3"):
        check_data(read_data_list(by_organ))


def test_a_remembered_check_notices_a_changed_organ(by_organ):
    source, memory = listed(by_organ, [{"ct": "p1/ct.nii", "label": FILES}]), by_organ / "memory.json"
    before = check_data(read_data_list(source), memory=memory).fingerprint()
    nifti(by_organ / FILES["tumour"], organs()["tumour"][::-1])
    assert check_data(read_data_list(source), memory=memory).fingerprint() != before


def test_slicers_layers_beside_their_scan(tmp_path, log):
    masks = organs()
    layers = np.stack([painted({"liver": 1, "spleen": 2}), masks["tumour"]])
    slicer(tmp_path / "a.seg.nrrd", layers, [("liver", 1, 0), ("spleen", 2, 0), ("tumour", 1, 1)])
    slicer(tmp_path / "b.seg.nrrd", painted({"liver": 2, "spleen": 1}), [("Spleen", 1, 0), ("liver", 2, 0)])
    for name in "ab":
        slicer(tmp_path / f"{name}.nrrd", ct())
    data_list = read_data_list(tmp_path)
    assert data_list.label_names == NAMES and [case.name for case in data_list.cases] == ["a", "b"]
    assert np.array_equal(label_of(data_list.cases[0]), in_ras(painted(IDS)))
    assert np.array_equal(label_of(data_list.cases[1]), in_ras(painted({"liver": 1, "spleen": 2})))
    (line,) = [line for line in log.text.splitlines() if "b.seg.nrrd" in line]
    assert "'Spleen' from 1 to 2, 'liver' from 2 to 1" in line and "'tumour' from 1 to 3" in log.text


def test_names_in_a_file_give_way_to_the_lists_table(tmp_path, log):
    nifti(tmp_path / "a.nii", ct())
    nifti(tmp_path / "m.nii", painted(IDS), names={1: "liver", 2: "Milz", 3: "tumour"})
    content = {"labels": {"tumor": 1, "spleen": 2, "liver": 5}, "training": [{"image": "a.nii", "label": "m.nii"}]}
    case, names = one_case(listed(tmp_path, content))
    assert names == {1: "tumor", 2: "spleen", 5: "liver"} and "2 is 'Milz', and is read as 'spleen'" in log.text
    assert np.array_equal(label_of(case), in_ras(painted({"liver": 5, "spleen": 2, "tumour": 1})))
    assert np.array_equal(label_of(matched_to([case], names)[0]), label_of(case))


def test_a_label_is_not_read_as_another_of_the_models_for_its_number(tmp_path):
    path, model = nifti(tmp_path / "m.nii", painted(IDS), names=NAMES), NAMES | {2: "kidney"}
    with pytest.raises(UserError, match="has 'spleen', for which the model has no label"):
        matched_to([one_case(path, masks_only=True)[0]], model)[0].read_mask()
    case, _ = one_case(path, masks_only=True, aliases={"spleen": "kidney"})
    assert np.array_equal(matched_to([case], model)[0].read_mask().array[0], painted(IDS))


def test_bare_label_maps_beside_named_masks_need_a_table(by_organ):
    nifti(by_organ / "p2/ct.nii", ct(1))
    nifti(by_organ / "p2/seg.nii", painted({"liver": 3, "tumour": 1}))
    data_list = read_data_list(by_organ)
    with pytest.raises(UserError, match="p2/seg.nii do not name their labels"):
        check_data(data_list)
    first, _ = data_list.with_label_names({1: "tumour", 3: "liver"}).cases
    assert np.array_equal(label_of(first), in_ras(painted({"liver": 3, "spleen": 2, "tumour": 1})))


def test_masks_are_matched_to_a_models_names(by_organ, log):
    model = {0: "background", 1: "body", 2: "Liver", 3: "spleen", 4: "tumor"}
    expected = painted({"liver": 2, "spleen": 3, "tumour": 4})
    nifti(by_organ / "plain.nii", painted(IDS))
    cases = [
        one_case(listed(by_organ, {"labels": IDS, "training": ["plain.nii"]}), masks_only=True)[0],
        Case("named", label=nifti(by_organ / "named.nii", painted(IDS), names=NAMES | {9: "absent"})),
        Case("folder", label=by_organ / "p1/seg"),
    ]
    for case in matched_to(cases, model):
        assert np.array_equal(case.read_mask().array[0], expected)
    assert "named.nii, labels are renumbered to match the model by name: 'liver' from 1 to 2" in log.text
    for case in matched_to(cases, {1: "spleen", 2: "tumour"}):
        with pytest.raises(UserError, match="has 'liver', for which the model has no label"):
            case.read_mask()


@pytest.mark.parametrize("affine", [AXIAL, OBLIQUE], ids=["axial", "oblique"])
@pytest.mark.parametrize("kind", ["RTSTRUCT", "BINARY", "FRACTIONAL", "LABELMAP"])
def test_dicom_contours_with_holes_islands_and_pieces(kind, affine, tmp_path):
    scan, masks = series(tmp_path / "p1", ct(), affine), dict(reversed(organs().items()))
    if kind == "LABELMAP":
        masks["liver"] &= ~masks["tumour"]
    path = rtstruct(scan / "RS", masks, affine) if kind == "RTSTRUCT" else dicom_seg(scan / "S.dcm", scan, masks, kind)
    expected = painted({"liver": 3, "spleen": 2, "tumour": 1})
    nifti(tmp_path / "ras.nii", in_ras(ct(), affine), read_data_list(scan).cases[0].read_image().affine)
    for source in (scan, listed(tmp_path, [{"image": "ras.nii", "label": str(path)}])):
        case, names = one_case(source)
        assert names == dict(enumerate(masks, start=1)) and path in case.files
        assert np.array_equal(label_of(case), in_ras(expected, affine))
    case, _ = one_case(scan, masks_only=True)
    assert np.array_equal(case.read_mask().array[0], expected) and scan in case.files
    assert np.allclose(case.read_mask().affine, affine, atol=1e-3)


def test_patients_folders_pair_contours_with_their_series(tmp_path, log):
    masks = organs()
    series(tmp_path / "p1/CT", ct())
    rtstruct(tmp_path / "p1/RT/rs.dcm", {"Spleen": masks["spleen"], "iso": [np.ones((1, 3))]}, numbers=[700, 0])
    series(tmp_path / "p2/plain", ct(1))
    scan = series(tmp_path / "p2/venous", ct(2), series_uid="2.25.9")
    for name in ("liver", "spleen"):
        dicom_seg(tmp_path / f"p2/{name}.dcm", scan, {name: masks[name]})
    data_list = read_data_list(tmp_path)
    first, plain, venous = data_list.cases
    assert data_list.label_names == {1: "liver", 2: "Spleen"} and plain.label is None
    assert np.array_equal(label_of(first), in_ras(painted({"spleen": 2})))
    assert np.array_equal(label_of(venous), in_ras(painted({"liver": 1, "spleen": 2})))
    assert "no closed contour for iso" in log.text and "'Spleen' from 700 to 2" in log.text


def test_contours_that_do_not_fit_are_refused(tmp_path):
    scan = series(tmp_path / "scan", ct())
    shifted, tilted = AXIAL + np.eye(4, k=3) * 200, AXIAL.copy()
    tilted[2, 0] = 1
    for affine, cause in ((shifted, "lie outside"), (tilted, "do not lie in the slices of")):
        path = rtstruct(tmp_path / "far/away/rs.dcm", organs(), affine)
        with pytest.raises(UserError, match=f"rs.dcm {cause} .*scan"):
            check_data(read_data_list(scan, label=path, modality="ct"))
    with pytest.raises(UserError, match="need their scan's grid"):
        one_case(path, masks_only=True)[0].read_mask()
    for name in ("old", "new"):
        rtstruct(scan / f"{name}.dcm", organs())
    assert "'liver' in both" in read_data_list(scan).problems[0]


def test_outlines_through_pixel_centres_and_keyholes():
    expected = np.zeros(SHAPE[:2], bool)
    expected[2:11, 3:13], expected[5:8, 6:9] = True, False
    outer, inner = [(2, 3), (2, 12), (10, 12), (10, 3)], [(4, 5), (8, 5), (8, 9), (4, 9)]
    assert np.array_equal(filled_polygons([np.array(outer, float), np.array(inner, float)], SHAPE[:2]), expected)
    keyhole = np.array([*outer, outer[0], *inner, inner[0]], float)
    assert np.array_equal(filled_polygons([keyhole], SHAPE[:2]), expected)


def test_polygons_fill_what_their_triangles_hold():
    rng, centres = np.random.default_rng(0), np.moveaxis(np.indices(SHAPE[:2]), 0, -1)
    for _ in range(50):
        points = rng.integers(-6, 26, (6, 2)) + rng.choice([0, 0.25, 0.5], (6, 2))
        expected = spatial.Delaunay(points).find_simplex(centres, tol=1e-9) >= 0
        assert np.array_equal(filled_polygons([points[spatial.ConvexHull(points).vertices]], SHAPE[:2]), expected)
