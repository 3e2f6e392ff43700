"""Small inputs with the traits of other tools' public bug reports, each with its right result.

A function writes into an empty folder, and returns what ``test_reported_inputs.py`` is to try.
"""

import bz2
import json

import nibabel as nib
import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

CASES = {}
SHAPE = (20, 16, 12)
GRID = np.array([[2.0, 0, 0, -20], [0, 2, 0, -15], [0, 0, 3, 10], [0, 0, 0, 1]])
TO_RAS = np.diag([-1.0, -1, 1, 1])


def case(function):
    CASES[function.__name__] = function
    return function


# ---- building blocks


def mask():
    array = np.zeros(SHAPE, np.uint8)
    array[3:12, 4:12, 2:9], array[13:17, 2:5, 6:10] = 1, 2
    return array


def ct(seed=0):
    array = np.full(SHAPE, -1000)
    array[2:-2, 1:-2] = 30
    return (array + 80 * mask() + np.random.default_rng(seed).integers(0, 40, SHAPE)).astype(np.int16)


def mr(seed=0):
    return ((ct(seed) + 1000) * 0.8).astype(np.int16)


def nifti(path, array, affine=GRID, *, qform=None, units="mm"):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nib.Nifti1Image(array, affine, dtype=array.dtype)
    image.header.set_xyzt_units(units)
    if qform is not None:
        image.set_qform(qform, 1, update_affine=False)
    nib.save(image, path)
    return path


def nrrd(path, array, affine=GRID, *, list_axis=None, fields=()):
    path.parent.mkdir(parents=True, exist_ok=True)
    lps = TO_RAS @ affine
    vectors = ["({},{},{})".format(*lps[:3, axis]) for axis in range(4)]
    directions, kinds = vectors[:3], ["domain"] * 3
    if list_axis is not None:
        directions.insert(list_axis, "none")
        kinds.insert(list_axis, "list")
    kind = {"float32": "float", "float64": "double"}.get(array.dtype.name, array.dtype.name)
    lines = ["NRRD0004", f"type: {kind}", f"dimension: {array.ndim}", "space: left-posterior-superior"]
    lines += ["sizes: " + " ".join(map(str, array.shape)), "space directions: " + " ".join(directions)]
    lines += ["kinds: " + " ".join(kinds), "endian: little", "encoding: raw", f"space origin: {vectors[3]}", *fields]
    path.write_bytes(("\n".join(lines) + "\n\n").encode() + array.tobytes("F"))
    return path


def segments(*names):
    return [
        f"Segment{n}_{key}:={value}"
        for n, name in enumerate(names)
        for key, value in (("ID", f"s{n}"), ("Name", name), ("LabelValue", n + 1), ("Layer", 0))
    ]


def dataset(pixels=None, sop=uid.CTImageStorage, **tags):
    """``pixels`` is (X, Y) or (X, Y, frames)."""
    item = Dataset()
    item.file_meta = FileMetaDataset()
    item.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    item.SOPClassUID, item.SOPInstanceUID = sop, uid.generate_uid()
    item.StudyInstanceUID, item.SeriesInstanceUID, item.FrameOfReferenceUID = "2.25.1", "2.25.2", "2.25.3"
    item.Modality, item.SeriesNumber, item.PatientID = "CT", 1, "phantom"
    if pixels is not None:
        item.Columns, item.Rows = pixels.shape[:2]
        item.SamplesPerPixel, item.PhotometricInterpretation = 1, "MONOCHROME2"
        item.BitsAllocated, item.BitsStored, item.HighBit = 16, 16, 15
        item.PixelRepresentation = int(pixels.dtype.kind == "i")
        item.PixelData = pixels.tobytes("F")
    for key, value in tags.items():
        setattr(item, key, value)
    return item


def tags(**values):
    item = Dataset()
    for key, value in values.items():
        setattr(item, key, value)
    return [item]


def geometry(affine, k):
    lps = TO_RAS @ affine
    sizes = np.linalg.norm(lps[:3, :2], axis=0)
    return (
        (lps[:3, 3] + k * lps[:3, 2]).round(5).tolist(),
        (lps[:3, :2] / sizes).T.ravel().round(7).tolist(),
        sizes[::-1].round(5).tolist(),
    )


AXIAL = TO_RAS @ GRID


def series(folder, array, affine=AXIAL, *, prefix="im", each=lambda k: {}, finish=lambda item: None, **shared):
    folder.mkdir(parents=True, exist_ok=True)
    for k in range(array.shape[2]):
        position, orientation, spacing = geometry(affine, k)
        own = {"ImagePositionPatient": position, "ImageOrientationPatient": orientation, "PixelSpacing": spacing}
        own |= {"InstanceNumber": k + 1, "SliceThickness": 3, "RescaleSlope": 1, "RescaleIntercept": 0}
        item = dataset(array[..., k], **own | shared | each(k))
        finish(item)
        item.save_as(folder / f"{prefix}{k:03d}.dcm", enforce_file_format=True)
    return folder


def enhanced(path, array, affine=AXIAL, *, order=None, slopes=None, **shared):
    """One multi-frame file, whose frames are the slices ``order``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    order = list(range(array.shape[2]) if order is None else order)
    item = dataset(array[..., order], uid.EnhancedCTImageStorage, NumberOfFrames=len(order), **shared)
    _, orientation, spacing = geometry(affine, 0)
    item.SharedFunctionalGroupsSequence = tags(
        PlaneOrientationSequence=tags(ImageOrientationPatient=orientation),
        PixelMeasuresSequence=tags(PixelSpacing=spacing, SliceThickness=3),
    )
    item.PerFrameFunctionalGroupsSequence = [
        tags(
            PlanePositionSequence=tags(ImagePositionPatient=geometry(affine, k)[0]),
            PixelValueTransformationSequence=tags(
                RescaleSlope=slopes[k] if slopes else 1, RescaleIntercept=0, RescaleType="HU"
            ),
        )[0]
        for k in order
    ]
    item.save_as(path, enforce_file_format=True)
    return path


def listed(folder, pairs, modality="CT", **header):
    rows = [{"image": str(image), **({"label": str(label)} if label else {})} for image, label in pairs]
    (folder / "list.json").write_text(json.dumps({"modality": modality, "training": rows, **header}))
    return folder / "list.json"


def nnunet(folder, channel_names, labels, *, scans=(ct,), label=None, count=3):
    for n in range(count):
        for channel, scan in enumerate(scans):
            nifti(folder / f"imagesTr/c{n}_{channel:04d}.nii.gz", scan(10 * n + channel))
        nifti(folder / f"labelsTr/c{n}.nii.gz", mask() if label is None else label)
    header = {"channel_names": dict(enumerate(channel_names)), "labels": labels, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(header | {"numTraining": count}))
    return folder


NAMES = {"background": 0, "organ": 1, "tumor": 2}

# ---- DICOM


@case
def dicom_plain(folder):
    """An ordinary axial series is read in place."""
    return {"image": series(folder, ct()), "array": ct(), "affine": AXIAL}


@case
def dicom_rle(folder):
    """A compressed series is read in place."""
    series(folder, ct(), finish=lambda item: item.compress(uid.RLELossless))
    return {"image": folder, "array": ct(), "affine": AXIAL}


@case
def dicom_gantry_tilt(folder):
    """TotalSegmentator#610. Slices tilted 20 degrees to the table's motion give a sheared affine."""
    angle, affine = np.radians(20), AXIAL.copy()
    affine[:3, 1] = [0, -2 * np.cos(angle), -2 * np.sin(angle)]
    series(folder, ct(), affine, GantryDetectorTilt=20)
    return {"image": folder, "array": ct(), "affine": affine}


@case
def dicom_slope_differs_by_slice(folder):
    """SimpleITK#1636. PET whose first slice has slope 1 and the others 0.002 or 90: all values kept, in float."""
    slopes, stored = [1] + [0.002] * 5 + [90] * 6, mr().astype(np.uint16)
    options = {"sop": uid.PositronEmissionTomographyImageStorage, "Modality": "PT"}
    series(folder, stored, each=lambda k: {"RescaleSlope": slopes[k]}, **options)
    return {"image": folder, "array": stored * np.array(slopes), "affine": AXIAL}


@case
def dicom_all_slopes_fractional(folder):
    """dcm2niix#978. Every slice has its own small slope. Each is applied."""
    slopes, stored = [round(0.01 + 0.003 * k, 4) for k in range(12)], mr().astype(np.uint16)
    options = {"sop": uid.PositronEmissionTomographyImageStorage, "Modality": "PT"}
    series(folder, stored, each=lambda k: {"RescaleSlope": slopes[k]}, **options)
    return {"image": folder, "array": stored * np.array(slopes), "affine": AXIAL}


@case
def dicom_enhanced_folder(folder):
    """MONAI#6944. One multi-frame file in a folder is read with its spacing."""
    return {"image": enhanced(folder / "a.dcm", ct()).parent, "array": ct(), "affine": AXIAL}


@case
def dicom_enhanced_file(folder):
    """MONAI#6944. The multi-frame file itself is named. It is read."""
    return {"image": enhanced(folder / "a.dcm", ct()), "array": ct(), "affine": AXIAL}


@case
def dicom_enhanced_descending(folder):
    """OHIF/Viewers#4352 (variant). Frames run head to foot. Each stays at its own position."""
    enhanced(folder / "a.dcm", ct(), order=range(11, -1, -1))
    return {"image": folder, "array": ct(), "affine": AXIAL}


@case
def dicom_enhanced_two_volumes(folder):
    """As dcm_qa_enh's files. Two echoes in one multi-frame file need `channels`, and are never one tall scan."""
    enhanced(folder / "a.dcm", ct(), order=[*range(12)] * 2)
    return {"image": folder, "refuse": "channels|repeated|volumes"}


@case
def dicom_all_at_one_position(folder):
    """ITK#112; as dcm_qa's mosaics and a cine. Files that share one position are time points: refuse them."""
    position = geometry(AXIAL, 0)[0]
    series(folder, mr(), ImagePositionPatient=position, sop=uid.MRImageStorage, Modality="MR")
    return {"image": folder, "refuse": "repeated|position|mosaic"}


@case
def dicom_two_echoes(folder):
    """SimpleITK#1185. Two echoes share a series UID. It is refused as repeated slices."""
    for echo in (1, 2):
        series(folder, mr(echo), prefix=f"e{echo}", sop=uid.MRImageStorage, Modality="MR", EchoNumbers=echo)
    return {"image": folder, "refuse": "repeated"}


@case
def dicom_two_series(folder):
    """MONAI#1044. Two series in one folder are refused as that."""
    series(folder, ct())
    return {"image": series(folder, ct(1), prefix="b", SeriesInstanceUID="2.25.9"), "refuse": "2 DICOM series"}


@case
def dicom_with_structure_set(folder):
    """SlicerRT#272. An RTSTRUCT lies beside the slices, with their series UID. The CT is read."""
    series(folder, ct())
    dataset(None, uid.RTStructureSetStorage, Modality="RTSTRUCT").save_as(folder / "RS.dcm", enforce_file_format=True)
    return {"image": folder, "array": ct(), "affine": AXIAL}


@case
def dicom_with_localizer(folder):
    """picai_prep#39. A coronal scout shares the series. It is left out."""
    series(folder, ct())
    coronal = AXIAL[:, [0, 2, 1, 3]]
    series(folder, ct()[..., :1], coronal, prefix="scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    return {"image": folder, "array": ct(), "affine": AXIAL}


@case
def dicom_thickness_tag_varies(folder):
    """Slicer#570 (variant). One evenly spaced series whose SliceThickness changes is read, not called two series."""
    series(folder, ct(), each=lambda k: {"SliceThickness": 3 if k < 6 else 5})
    return {"image": folder, "array": ct(), "affine": AXIAL}


@case
def dicom_without_preamble(folder):
    """pydicom#2231. One of three series lacks the DICM mark. It is read."""
    for n in range(3):
        series(folder / f"p{n}", ct(n))
    for path in (folder / "p2").iterdir():
        content = path.read_bytes()
        path.write_bytes(content[144 + int.from_bytes(content[140:144], "little") :])
    return {"data": folder, "options": {"modality": "ct"}, "count": 3}


# ---- NIfTI and NRRD geometry


@case
def sform_lost_its_scale(folder):
    """unetr_plus_plus#5. The sform has unit steps; qform and pixdim say 2 x 2 x 3 mm. Those are used."""
    path = nifti(folder / "a.nii", mr(), np.eye(4))
    header = nib.load(path).header.copy()
    header.set_qform(GRID, 1)
    header.set_data_offset(352)
    path.write_bytes(header.binaryblock + path.read_bytes()[348:])
    return {"data": folder, "options": {"modality": "mri"}, "spacing": (2, 2, 3)}


@case
def label_saved_with_identity_affine(folder):
    """TorchIO#1071. Same shape as the scan, but the header was lost. Refuse it; never shrink it into a corner."""
    pair = nifti(folder / "a.nii", ct(), np.diag([2.0, 2, 3, 1])), nifti(folder / "m.nii", mask(), np.eye(4))
    return {"data": listed(folder, [pair]), "refuse": "header"}


@case
def label_origin_far_away(folder):
    """nnUNet#2551. The label's origin is 300 mm off. It is refused as that."""
    far = GRID.copy()
    far[2, 3] += 300
    pair = nifti(folder / "a.nii", ct()), nifti(folder / "m.nii", mask(), far)
    return {"data": listed(folder, [pair]), "refuse": "different places"}


@case
def nifti_in_microns(folder):
    """ITK#4595. xyzt_units is microns. The spacing is 2 x 2 x 3 mm."""
    path = nifti(folder / "a.nii", ct(), np.diag([1e3, 1e3, 1e3, 1]) @ GRID, units="micron")
    return {"image": path, "array": ct(), "affine": GRID}


@case
def nifti_sheared(folder):
    """dcm2niix#253. A sheared sform is kept."""
    affine = GRID.copy()
    affine[1, 2] = 1
    return {"image": nifti(folder / "a.nii", ct(), affine), "array": ct(), "affine": affine}


@case
def nrrd_oblique(folder):
    """MONAI#7371. Permuted, oblique directions are kept."""
    affine = np.array([[0, 0.3, 3, 5], [2, 0, 0, -7], [0, 1.98, -0.45, 9], [0, 0, 0, 1]])
    return {"image": nrrd(folder / "a.nrrd", ct(), affine), "array": ct(), "affine": affine}


@case
def nrrd_channels_first(folder):
    """MONAI#8653. A leading list axis gives channels."""
    path = nrrd(folder / "a.nrrd", np.stack([mr(0), mr(1)]), list_axis=0)
    return {"image": path, "channels": [1], "array": mr(1), "affine": GRID}


@case
def nrrd_channels_last(folder):
    """MONAI#8653 (variant). A trailing list axis gives channels."""
    path = nrrd(folder / "a.nrrd", np.stack([mr(0), mr(1), mr(2)], -1).astype(np.float32), list_axis=3)
    return {"image": path, "channels": [1], "array": mr(1), "affine": GRID}


@case
def nrrd_bzip2(folder):
    """As pynrrd's bz2 file. A sound bzip2 NRRD is read."""
    header, voxels = (path := nrrd(folder / "a.nrrd", ct())).read_bytes().split(b"\n\n", 1)
    path.write_bytes(header.replace(b"raw", b"bzip2") + b"\n\n" + bz2.compress(voxels))
    return {"image": path, "array": ct(), "affine": GRID}


@case
def nifti_vector_5d(folder):
    """MONAI#3176. (X, Y, Z, 1, 2) is two channels."""
    path = nifti(folder / "a.nii", np.stack([mr(0), mr(1)], -1)[..., None, :])
    return {"image": path, "channels": [1], "array": mr(1), "affine": GRID}


@case
def nifti_rgb(folder):
    """neuroglancer-scripts#22. RGB voxels are refused as colour."""
    array = np.zeros(SHAPE, [(key, "u1") for key in "RGB"])
    return {"image": nifti(folder / "a.nii", array), "refuse": "colour"}


# ---- labels


@case
def label_int64(folder):
    """nibabel#1046. 64-bit labels are read."""
    return {"label": nifti(folder / "m.nii", mask().astype(np.int64)), "array": mask(), "affine": GRID}


@case
def label_int64_nrrd(folder):
    """nibabel#1046 (variant). 64-bit labels in NRRD, as NumPy's default integers give, are read."""
    return {"label": nrrd(folder / "m.nrrd", mask().astype(np.int64)), "array": mask(), "affine": GRID}


@case
def label_scaled_into_bytes(folder):
    """TorchIO#220. Labels 0-12 stored as bytes with a slope read as 0.988, 2.024... They are rounded."""
    array = mask()
    array[0, 0, 0] = 12
    image = nib.Nifti1Image(array.astype(np.float32), GRID)
    image.set_data_dtype(np.uint8)
    nib.save(image, folder / "m.nii")
    return {"label": folder / "m.nii", "array": array, "affine": GRID}


@case
def label_0_255(folder):
    """nnUNet#1777. The table says 1 and the files hold 255. That is said."""
    nnunet(folder, ["CT"], {"background": 0, "organ": 1}, label=(mask() > 0).astype(np.uint8) * 255)
    return {"data": folder, "warn": "255"}


@case
def label_is_the_scan(folder):
    """nnUNet#1007. The CT was copied as its label. It is refused."""
    return {"label": nifti(folder / "m.nii", ct()), "refuse": "-1000"}


@case
def label_empty(folder):
    """nnUNet#2767. An all-zero mask is a valid negative case."""
    nnunet(folder, ["CT"], NAMES)
    nifti(folder / "labelsTr/c1.nii.gz", mask() * 0)
    return {"data": folder, "count": 3}


@case
def seg_nrrd_cropped(folder):
    """Slicer#5323. A segmentation cropped to its extent lands where it belongs."""
    affine = GRID @ nib.affines.from_matvec(np.eye(3), [3, 2, 2])
    label = nrrd(folder / "m.seg.nrrd", mask()[3:17, 2:12, 2:10], affine, fields=segments("organ", "tumor"))
    return {"data": listed(folder, [(nrrd(folder / "a.nrrd", ct()), label)]), "mask": mask()}


@case
def seg_nrrd_layers(folder):
    """MONAILabel#565. Overlapping segments in two layers are merged, and the later segment wins."""
    layers = np.stack([mask() > 0, 2 * (mask() == 2)]).astype(np.uint8)
    fields = [field.replace("1_Layer:=0", "1_Layer:=1") for field in segments("organ", "tumor")]
    return {"label": nrrd(folder / "m.seg.nrrd", layers, list_axis=0, fields=fields), "array": mask(), "affine": GRID}


@case
def seg_nrrd_values_differ_by_file(folder):
    """nnUNet#2220. The headers say that 1 is the organ in one file and the tumour in the other. Say so."""
    swapped = np.array([0, 2, 1], np.uint8)[mask()]
    pairs = [
        (nrrd(folder / "a.nrrd", ct()), nrrd(folder / "a.seg.nrrd", mask(), fields=segments("organ", "tumor"))),
        (nrrd(folder / "b.nrrd", ct(1)), nrrd(folder / "b.seg.nrrd", swapped, fields=segments("tumor", "organ"))),
    ]
    return {"data": listed(folder, pairs, labels=NAMES), "warn": "b.seg.nrrd"}


@case
def seg_nrrd_beside_its_scan(folder):
    """MONAI#4238. labels/NAME.seg.nrrd, as Slicer names it, pairs with images/NAME.nrrd."""
    for n in range(2):
        nrrd(folder / f"images/c{n}.nrrd", ct(n))
        nrrd(folder / f"labels/c{n}.seg.nrrd", mask(), fields=segments("organ", "tumor"))
    return {"data": folder, "options": {"modality": "ct"}, "count": 2, "mask": mask()}


@case
def label_folder_of_one_file_per_organ(folder):
    """TotalSegmentator#235. Its default output is merged."""
    for value, name in ((1, "liver"), (2, "spleen")):
        nifti(folder / f"seg/{name}.nii.gz", (mask() == value).astype(np.uint8))
    pair = nifti(folder / "a.nii", ct()), folder / "seg"
    return {"data": listed(folder, [pair]), "mask": mask()}


@case
def generate_from_masks_with_other_names(folder):
    """tutorials#1940. The masks' table says that 2 is the spleen, and the model's 2 is the liver. It is refused."""
    nifti(folder / "m.nii", mask())
    content = {"labels": {"1": "body", "2": "spleen"}, "training": [{"label": "m.nii"}]}
    (folder / "dataset.json").write_text(json.dumps(content))
    return {"masks": folder, "refuse": "spleen"}


@case
def itksnap_label_file(folder):
    """itksnap#154. As label_names it is read."""
    rows = ['0 0 0 0 0 0 0 "Clear Label"', '1 255 0 0 1 1 1 "organ"', '2 0 255 0 1 1 1 "tumor"']
    (folder / "names.txt").write_text("# ITK-SnAP Label Description File\n" + "\n".join(rows) + "\n")
    data = listed(folder, [(nifti(folder / "a.nii", ct()), nifti(folder / "m.nii", mask()))])
    return {"data": data, "check": {"label_names": folder / "names.txt"}, "names": {2: "tumor"}}


# ---- nnU-Net folders


@case
def nnunet_region_of_one_label(folder):
    """nnUNet#2651, #2316. The region "tumor": [2] names label 2, so roi_labels can use it."""
    nnunet(folder, ["CT"], {"background": 0, "organ": [1, 2], "tumor": [2]})
    return {"data": folder, "check": {"roi_labels": ["tumor"]}, "names": {2: "tumor"}}


@case
def nnunet_regions(folder):
    """nnUNet#3042. Unions beside a plain id: the id is named, and the unnamed ones are reported."""
    nnunet(folder, ["CT"], {"background": 0, "organ": [1, 2], "tumor": 2})
    return {"data": folder, "names": {2: "tumor"}, "warn": "does not name"}


@case
def nnunet_ignore_label(folder):
    """nnUNet#2138. Four slices in five are "ignore", which means unannotated. Warn; it is not a tissue."""
    label = np.where(np.arange(12) % 5 == 0, mask(), 3).astype(np.uint8)
    return {"data": nnunet(folder, ["CT"], NAMES | {"ignore": 3}, label=label), "warn": "ignore"}


@case
def nnunet_channels(folder):
    """nnUNet#306. --channels 1 takes the _0001 files."""
    nnunet(folder, ["T1", "T2", "FLAIR"], NAMES, scans=(mr,) * 3)
    return {"data": folder, "options": {"channels": [1]}, "scan": mr(1)}


@case
def nnunet_channel_file_missing(folder):
    """nnUNet#698, #513 (variant). c0 has no _0001. --channels 1 names the missing file; it never takes _0002."""
    nnunet(folder, ["T1", "T2", "FLAIR"], NAMES, scans=(mr,) * 3)
    (folder / "imagesTr/c0_0001.nii.gz").unlink()
    return {"data": folder, "options": {"channels": [1]}, "refuse": "c0"}


@case
def nnunet_no_norm_channel(folder):
    """nnUNet#2916. A channel named noNorm asks for --modality."""
    return {"data": nnunet(folder, ["noNorm"], NAMES, scans=(mr,)), "refuse": "--modality"}


@case
def nnunet_pet_named_ct(folder):
    """nnUNet#2985. A channel of SUVs is named CT. It is refused as not HU."""
    nnunet(folder, ["CT", "CT"], NAMES, scans=(ct, lambda seed: (mr(seed) / 60).astype(np.float32)))
    return {"data": folder, "options": {"channels": [1]}, "refuse": "not in HU"}


# ---- intensities


@case
def ct_with_1024_added(folder):
    """CERR#494, lungmask#108. Unsigned CT with air at 24 and water at 1024 is refused as not HU, as the docs say."""
    nifti(folder / "a.nii", (ct() + 1024).astype(np.uint16))
    return {"data": folder, "options": {"modality": "ct"}, "refuse": "HU"}


@case
def mr_in_a_set_marked_ct(folder):
    """nnUNet#2174. An MR with no negative value, among CTs in a set marked CT, is refused."""
    nnunet(folder, ["CT"], NAMES)
    nifti(folder / "imagesTr/c2_0000.nii.gz", mr())
    return {"data": folder, "refuse": "c2.*not in HU"}


@case
def ct_in_0_255(folder):
    """TotalSegmentator#455. Windowed CT is refused as not HU."""
    nifti(folder / "a.nii", ((ct().clip(-160, 240) + 160) / 400 * 255).astype(np.uint8))
    return {"data": folder, "options": {"modality": "ct"}, "refuse": "not in HU"}


@case
def ct_padded_with_minus_3024(folder):
    """vtk-dicom#173. Padding outside the field of view becomes air."""
    array = ct()
    array[:2], array[-1] = -3024, -2048
    nifti(folder / "a.nii", array)
    return {"data": folder, "options": {"modality": "ct"}, "input": (array.clip(-1000, 1000) + 1000) / 2000}


@case
def mr_z_scored(folder):
    """nnUNet#2796. Skull-stripped, z-scored MR with negative values is scaled linearly by its percentiles."""
    inside = ct() > -500
    array = np.where(inside, (mr() - mr()[inside].mean()) / mr()[inside].std(), 0).astype(np.float32)
    nifti(folder / "a.nii", array)
    low, high = np.percentile(array, (0, 99.5))
    return {"data": folder, "options": {"modality": "mri"}, "input": (array - low) / (high - low)}
