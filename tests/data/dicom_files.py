"""Small DICOM files, written tag by tag from an array and its RAS affine."""

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset, FileMetaDataset, uid

from monai_gen.data import Volume

SHAPE = (10, 8, 12)
AXIAL = np.array([[-2.0, 0, 0, 20], [0, -1.5, 0, 15], [0, 0, 3, 10], [0, 0, 0, 1]])
TO_LPS = np.diag([-1.0, -1, 1, 1])


def voxels(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).integers(-1000, 1000, shape).astype(np.int16)


def assert_same_in_the_world(volume, array, affine):
    found, wanted = volume.to_ras(), Volume(np.reshape(array, (-1, *np.shape(array)[-3:])), affine).to_ras()
    np.testing.assert_allclose(found.array, wanted.array, rtol=1e-6, strict=False)
    assert found.array.shape == wanted.array.shape and found.has_grid(wanted.shape, wanted.affine)


def tags(**values):
    item = Dataset()
    item.update({key: value for key, value in values.items() if value is not None})
    return item


def save(path, pixels=None, *, finish=None, **values):
    """``pixels`` is (X, Y) or (X, Y, frames)."""
    identity = {"SOPClassUID": uid.CTImageStorage, "SOPInstanceUID": uid.generate_uid(), "Modality": "CT"}
    item = tags(**identity | {"SeriesInstanceUID": "2.25.2"} | values)
    item.file_meta = FileMetaDataset()
    item.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if pixels is not None:
        item.set_pixel_data(np.ascontiguousarray(pixels.T), values.get("PhotometricInterpretation", "MONOCHROME2"), 16)
    if finish:
        finish(item)
    path.parent.mkdir(parents=True, exist_ok=True)
    item.save_as(path, enforce_file_format=True)
    return path


def placed(affine, depth):
    lps = TO_LPS @ affine
    sizes = np.linalg.norm(lps[:3, :2], axis=0)
    return {
        "ImagePositionPatient": apply_affine(lps, [0, 0, depth]).round(5).tolist(),
        "ImageOrientationPatient": (lps[:3, :2] / sizes).T.ravel().round(7).tolist(),
        "PixelSpacing": sizes[::-1].round(5).tolist(),
    }


def series(folder, array=None, affine=AXIAL, *, name="im{:02d}.dcm", depths=None, each=lambda k: {}, **shared):
    array = voxels() if array is None else array
    for k in range(array.shape[2]):
        own = placed(affine, k if depths is None else depths[k]) | {"InstanceNumber": k + 1}
        save(folder / name.format(k), array[..., k], **own | shared | each(k))
    return folder


def enhanced(path, array, depths, affine=AXIAL, *, slopes=None, echoes=None, **shared):
    """One file, whose frame k is ``array[..., k]`` at ``depths[k]``."""
    grid = placed(affine, 0)
    common = tags(
        PlaneOrientationSequence=[tags(ImageOrientationPatient=grid["ImageOrientationPatient"])],
        PixelMeasuresSequence=[tags(PixelSpacing=grid["PixelSpacing"])],
    )
    frames = [
        tags(
            PlanePositionSequence=[tags(ImagePositionPatient=placed(affine, depth)["ImagePositionPatient"])],
            PixelValueTransformationSequence=slopes and [tags(RescaleSlope=slopes[k], RescaleIntercept=0)],
            MREchoSequence=echoes and [tags(EffectiveEchoTime=echoes[k])],
        )
        for k, depth in enumerate(depths)
    ]
    groups = {"SharedFunctionalGroupsSequence": [common], "PerFrameFunctionalGroupsSequence": frames}
    return save(path, array, SOPClassUID=uid.EnhancedCTImageStorage, **groups, **shared)
