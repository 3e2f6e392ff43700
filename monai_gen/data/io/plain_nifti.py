"""Small NIfTI files with nothing to mend or to say, for which NiBabel's objects cost more than the voxels.

Nothing is refused here. Whatever is unusual or damaged is left to ``read_nifti``, which has the checks.
"""

import math
import zlib
from contextlib import suppress
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.quaternions import quat2mat

from monai_gen.data.io.stored import Stored
from monai_gen.utils.limits import MAX_AXIS_SIZE

_SMALL_BYTES = 2**15
_HEADER_BYTES = 352
_GZIP = zlib.MAX_WBITS | 16
_NO_EXTENSIONS = b"n+1\0\0\0\0\0"
_TYPES = {nib.nifti1.data_type_codes[name]: np.dtype(name) for name in ("uint8", "int16", "uint16", "int32", "float32")}


def _first_bytes(path: Path, most: int = 0) -> bytes:
    """A small file, or the start of any, unpacked. It is empty if that fails."""
    with suppress(OSError, zlib.error), open(path, "rb", buffering=0) as stream:
        start = stream.read(4 * most or _SMALL_BYTES)
        if not path.name.lower().endswith(".gz"):
            return start
        if most:
            return zlib.decompressobj(_GZIP).decompress(start, most)
        if len(start) < _SMALL_BYTES:
            return zlib.decompress(start, _GZIP)
    return b""


def lacks_extensions(path: Path) -> bool:
    """Whether this is surely a NIfTI-1 file without any."""
    return _first_bytes(path, _HEADER_BYTES).endswith(_NO_EXTENSIONS, 0, _HEADER_BYTES)


def read_plain_nifti(path: Path) -> Stored | None:
    """None unless the file is a small 3D NIfTI-1 in millimetres, unscaled, whose sform the whole header agrees with."""
    content = _first_bytes(path)
    if not content.endswith(_NO_EXTENSIONS, 0, _HEADER_BYTES) or len(content) <= _HEADER_BYTES:
        return None
    header = np.frombuffer(content, nib.Nifti1Header.template_dtype, 1)[0]
    axes, *shape = header["dim"][:4].tolist()
    dtype, slope = _TYPES.get(int(header["datatype"])), float(header["scl_slope"])
    is_plain = (
        dtype is not None
        and (header["sizeof_hdr"], header["vox_offset"], axes) == (nib.Nifti1Header.sizeof_hdr, _HEADER_BYTES, 3)
        and 1 < min(shape) <= max(shape) <= MAX_AXIS_SIZE
        and len(content) == _HEADER_BYTES + math.prod(shape) * dtype.itemsize
        and (slope == 0 or math.isnan(slope) or (slope, header["scl_inter"]) == (1, 0))
        and int(header["xyzt_units"]) & 7 in (0, 2)
    )
    if not is_plain or (affine := _undisputed_sform(header)) is None:
        return None
    return Stored(np.ndarray(shape, dtype, content, _HEADER_BYTES, order="F").copy("F"), affine)


def _undisputed_sform(header: np.void) -> np.ndarray | None:
    rows = [header[name].tolist() for name in ("srow_x", "srow_y", "srow_z")]
    handedness, *sizes = header["pixdim"][:4].tolist()
    steps = zip(sizes, *rows, strict=False)
    agrees = all(abs(math.hypot(*step) - size) < 1e-3 * size for size, *step in steps)
    if not (agrees and handedness in (-1, 1) and 0 < header["sform_code"] < 5 and 0 <= header["qform_code"] < 5):
        return None
    if header["qform_code"]:
        vector = [float(header[f"quatern_{x}"]) for x in "bcd"]
        rest = 1 - math.hypot(*vector) ** 2
        rest = 0 if abs(rest) < nib.Nifti1Header.quaternion_threshold else rest
        if not rest >= 0:
            return None
        turned = (quat2mat([math.sqrt(rest), *vector]) * (*sizes[:2], sizes[2] * handedness)).tolist()
        qform = ([*row, float(header[f"qoffset_{x}"])] for row, x in zip(turned, "xyz", strict=True))
        if not all(math.dist(own, other) < 9e-4 for own, other in zip(rows, qform, strict=True)):
            return None
    return np.array([*rows, [0, 0, 0, 1.0]])
