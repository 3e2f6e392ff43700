"""Scans and labels in the forms that tools save. highdicom writes the DICOM-SEG files, and pynrrd the NRRD ones."""

import json

import highdicom as hd
import nibabel as nib
import nrrd
import numpy as np
import pydicom
from contourpy import contour_generator
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.sr.codedict import codes
from scipy.spatial.transform import Rotation

from monai_gen.data import Volume

SHAPE = (21, 17, 9)
TO_LPS = np.diag([-1.0, -1, 1, 1])
AXIAL = TO_LPS @ nib.affines.from_matvec(np.diag([1.5, 2, 3]), [-20, -15, 10])
OBLIQUE = nib.affines.from_matvec(Rotation.from_euler("xyz", [25, -35, 70], degrees=True).as_matrix()) @ AXIAL


def organs():
    """A liver with a cavity that holds an island, a spleen in two pieces far apart, and a tumour in the liver."""
    liver, spleen, tumour = np.zeros((3, *SHAPE), bool)
    liver[1:14, 2:13, 2:6], liver[3:10, 4:11, 3:5], liver[5:8, 6:9, 3] = True, False, True
    spleen[16:20, 1:4, 0:2], spleen[15:21, 12:17, 7], spleen[16:19, 5:8, 1] = True, True, True
    tumour[11:13, 5:8, 4:6] = True
    return {"liver": liver, "spleen": spleen, "tumour": tumour}


def painted(ids, masks=None):
    """The label map in which each name of ``ids`` lies over those before it."""
    label = np.zeros(SHAPE, np.uint8)
    for name, value in ids.items():
        label[(masks or organs())[name]] = value
    return label


def ct(seed=0):
    return np.random.default_rng(seed).integers(-1000, 500, SHAPE).astype(np.int16)


def in_ras(array, affine=AXIAL):
    return Volume(array[None], affine).to_ras().array[0]


def label_of(case):
    image = case.read_image()
    return case.read_label(image.shape, image.affine).array[0]


def listed(folder, content, name="list.json"):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder / name


def nifti(path, array, affine=AXIAL, names=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nib.Nifti1Image(array.astype(np.int16), affine)
    if names:
        labels = "".join(f'<Label Key="{key}">{name}</Label>' for key, name in names.items())
        image.header.extensions.append(nib.nifti1.Nifti1Extension(0, f"<Table>{labels}</Table>".encode()))
    nib.save(image, path)
    return path


def slicer(path, array, segments=()):
    """``segments`` has (name, value, layer). An array with layers has them first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lps = TO_LPS @ AXIAL
    directions = np.vstack([np.full((array.ndim - 3, 3), np.nan), lps[:3, :3].T])
    header = {"space": "left-posterior-superior", "space directions": directions, "space origin": lps[:3, 3]}
    for index, segment in enumerate(segments):
        header |= {
            f"Segment{index}_{key}": own for key, own in zip(("Name", "LabelValue", "Layer"), segment, strict=True)
        }
    nrrd.write(str(path), array.astype(np.int16), header)
    return path


def tags(**values):
    item = Dataset()
    for key, value in values.items():
        setattr(item, key, value)
    return item


def _saved(path, kind, **values):
    item = tags(SOPClassUID=kind, SOPInstanceUID=uid.generate_uid(), StudyInstanceUID="2.25.1", **values)
    item.file_meta = FileMetaDataset(tags(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    path.parent.mkdir(parents=True, exist_ok=True)
    item.save_as(path, enforce_file_format=True)
    return path


def series(folder, array, affine=AXIAL, series_uid="2.25.2"):
    lps = TO_LPS @ affine
    sizes = np.linalg.norm(lps[:3, :3], axis=0)
    blank = "PatientBirthDate PatientSex StudyID StudyDate StudyTime AccessionNumber ReferringPhysicianName"
    for k in range(array.shape[2]):
        _saved(
            folder / f"{k}.dcm", uid.CTImageStorage, Modality="CT", SeriesInstanceUID=series_uid, PatientID="phantom",
            PatientName="phantom^x", FrameOfReferenceUID="2.25.3", InstanceNumber=k + 1, SliceThickness=3,
            ImagePositionPatient=(lps[:3, 3] + k * lps[:3, 2]).round(5).tolist(),
            ImageOrientationPatient=(lps[:3, :2] / sizes[:2]).T.ravel().round(7).tolist(),
            PixelSpacing=sizes[1::-1].round(5).tolist(), Columns=array.shape[0], Rows=array.shape[1], SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2", BitsAllocated=16, BitsStored=16, HighBit=15, PixelRepresentation=1,
            PixelData=array[..., k].tobytes("F"), **dict.fromkeys(blank.split(), ""),
        )  # fmt: skip
    return folder


def dicom_seg(path, scan, masks, kind="BINARY"):
    sources = [pydicom.dcmread(scan / f"{k}.dcm") for k in range(SHAPE[2])]
    descriptions = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Organ, codes.SCT.Liver, "MANUAL")
        for number, name in enumerate(masks, start=1)
    ]
    array = np.stack([mask.T for mask in masks.values()], -1)
    array = np.where(array, 0.6, 0.4 * np.roll(array, 1, 1)) if kind == "FRACTIONAL" else array
    path.parent.mkdir(parents=True, exist_ok=True)
    hd.seg.Segmentation(sources, array, kind, descriptions, hd.UID(), 9, hd.UID(), 1, "x", "x", "1", "1").save_as(path)
    return path


def outlines(mask):
    """contourpy's lines halfway between pixels, as (points, 3) in voxels."""
    for k in range(mask.shape[2]):
        for line in contour_generator(z=np.pad(mask[..., k], 1).T.astype(float)).lines(0.5):
            yield np.column_stack([line[:-1] - 1, np.full(len(line) - 1, k)])


def rtstruct(path, contours, affine=AXIAL, series_uid="2.25.2", numbers=None):
    """``contours`` has, by name, a mask or its outlines."""
    rois, drawn = [], []
    for number, (name, own) in zip(numbers or range(1, 99), contours.items(), strict=False):
        lines = [
            nib.affines.apply_affine(TO_LPS @ affine, line)
            for line in (outlines(own) if isinstance(own, np.ndarray) else own)
        ]
        items = [
            tags(
                ContourGeometricType="POINT" if len(line) == 1 else "CLOSED_PLANAR",
                ContourData=line.round(2).ravel().tolist(),
            )
            for line in lines
        ]
        rois.append(tags(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID="2.25.3"))
        drawn.insert(0, tags(ReferencedROINumber=number, ContourSequence=items))
    study = tags(RTReferencedSeriesSequence=[tags(SeriesInstanceUID=series_uid)])
    return _saved(
        path, uid.RTStructureSetStorage, Modality="RTSTRUCT", SeriesInstanceUID=uid.generate_uid(),
        ReferencedFrameOfReferenceSequence=[tags(RTReferencedStudySequence=[study])], StructureSetROISequence=rois,
        ROIContourSequence=drawn,
    )  # fmt: skip
