"""PNG, TIFF, JPEG and BMP files as volumes of one slice."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from monai_gen.data.io.stored import Stored, check_shape, damage_named
from monai_gen.errors import UserError

BITMAP_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp")


def is_bitmap(path: Path) -> bool:
    return path.name.lower().endswith(BITMAP_SUFFIXES)


def is_one_bit(path: Path) -> bool:
    """From the header alone. False for a damaged file, which its reader will name."""
    with suppress(OSError, SyntaxError, Image.DecompressionBombError), Image.open(path) as picture:
        return picture.mode == "1"
    return False


def read_bitmap(path: Path, *, label: bool = False) -> Stored:
    """(columns, rows, 1, channels), and an affine of 1 mm that puts the top row at the front.

    Colour gives three channels. Of a ``label``'s palette, the indices are read.
    """
    with damage_named(path, SyntaxError, Image.DecompressionBombError), Image.open(path) as picture:
        check_shape(path, picture.size)
        _check_lossless(path, picture, label)
        pixels = _pixels(ImageOps.exif_transpose(picture), label)
    if (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    elif label:
        raise UserError(f"{path} is a colour picture. Save the label map in grey or with a palette.")
    affine = np.diag([1.0, -1, 1, 1])
    affine[1, 3] = len(pixels) - 1
    return Stored(pixels.swapaxes(0, 1)[:, :, None], affine, channels_are="colour channels")


def _check_lossless(path: Path, picture: Image.Image, label: bool) -> None:
    if picture.format == "TIFF" and (pages := getattr(picture, "n_frames", 1)) > 1:
        raise UserError(f"{path} is a stack of {pages} pictures, with no place in space. Save it as NIfTI.")
    if label and picture.format == "JPEG":
        raise UserError(f"{path} is a JPEG, whose compression changes labels. Save the label map as PNG.")
    # Pillow keeps only the high byte of these.
    if len(picture.getbands()) > 1 and any(";16" in str(tile[3]) for tile in getattr(picture, "tile", ())):
        raise UserError(f"{path} has 16 bits in each of several channels. Save it as 16-bit grey, or with 8 bits.")


def _pixels(picture: Image.Image, label: bool) -> np.ndarray:
    """(rows, columns, channels). What is wholly transparent is 0."""
    if len(picture.getbands()) == 1 and (label or picture.mode != "P"):
        return np.array(picture)[..., None]
    colours = np.array(picture.convert("RGBA"))
    return colours[..., :3] * (colours[..., 3:] > 0)
