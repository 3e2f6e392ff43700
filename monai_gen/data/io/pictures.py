"""Contact sheets: three orthogonal slices of each volume, or a picture itself. The patient's left is on the left."""

import colorsys
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from monai_gen.data.intensity import Channel
from monai_gen.utils.modalities import is_ct

_TILE = 144
_SINGLE_TILE = 256
_CAPTION = 16
_CT_DISPLAY = (-400.0, 500.0)
_HUES = [colorsys.hsv_to_rgb(value * 0.618 % 1, 0.6, 0.9 if value else 0.1) for value in range(256)]
_LABEL_COLOURS = (np.array(_HUES) * 255).astype(np.uint8)


def slice_centre(shape: Sequence[int], label: np.ndarray | None) -> tuple[int, ...]:
    """A voxel in the middle of the rarest label, where a lesion usually is, or the middle of the volume."""
    if label is None or not label.any():
        return tuple(size // 2 for size in shape)
    values, counts = np.unique(label[label > 0], return_counts=True)
    points = np.argwhere(label == values[counts.argmin()])
    return tuple(points[np.linalg.norm(points - points.mean(axis=0), axis=1).argmin()])


def _colour_index(label: np.ndarray | int) -> np.ndarray:
    """Colours repeat beyond 255, but for the background's."""
    return np.where(label, (np.asarray(label, int) - 1) % 255 + 1, 0)


def _enlarged(plane: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Upright, and at this width and height by nearest neighbour."""
    upright = Image.fromarray(np.rot90(plane).astype(np.float32))
    return np.asarray(upright.resize(size.tolist(), Image.Resampling.NEAREST))


def _outlined(pixels: np.ndarray, label: np.ndarray) -> np.ndarray:
    """RGB pixels, with each label's outermost ones in its colour."""
    # Where two labels meet, the higher is drawn, so that the line is one pixel wide.
    edge = label > ndimage.grey_erosion(label, footprint=ndimage.generate_binary_structure(2, 1))
    return np.where(edge[..., None], _LABEL_COLOURS[_colour_index(label)], pixels)


def _strip(
    image: np.ndarray | None, label: np.ndarray | None, centre: Sequence[int], spacing: Sequence[float]
) -> Image.Image:
    """An image in 0-1 with the label's outline over it, or the label alone, filled."""
    shape = next(volume.shape for volume in (image, label) if volume is not None)
    single = 1 in shape  # It may be a picture, which has no left or right of a patient.
    axes, side = ([2 - shape[::-1].index(1)], _SINGLE_TILE) if single else ([2, 1, 0], _TILE)
    strip = Image.new("RGB", (len(axes) * side, side))
    for column, axis in enumerate(axes):
        extent = np.delete(np.multiply(shape, spacing), axis)
        size = np.maximum(extent / extent.max() * (side - 2), 1).astype(int)
        grey, ids = (None if own is None else _enlarged(own.take(centre[axis], axis), size) for own in (image, label))
        if grey is not None:
            pixels = (grey.clip(0, 1) * 255).astype(np.uint8)[..., None].repeat(3, 2)
        elif ids is not None:
            pixels = _LABEL_COLOURS[_colour_index(ids)]
        tile = Image.fromarray(pixels if ids is None else _outlined(pixels, ids))
        strip.paste(tile, (column * side + (side - size[0]) // 2, (side - size[1]) // 2))
        letters = "" if single else "LR" if axis else "PA"
        for text, left, anchor in zip(letters, (2, side - 3), ("lm", "rm"), strict=False):
            place = column * side + left, side // 2
            ImageDraw.Draw(strip).text(place, text, fill="yellow", anchor=anchor, stroke_width=1, stroke_fill="black")
    return strip


def image_strip(
    image: np.ndarray, modality: str, centre: Sequence[int], spacing: Sequence[float], label: np.ndarray | None = None
) -> Image.Image:
    """Axial, coronal and sagittal slices of an (X, Y, Z) RAS image in output units, under ``label``'s outline."""
    return channel_strips(image[None], [Channel(name=modality, modality=modality)], centre, spacing, label)


def channel_strips(
    image: np.ndarray,
    channels: Sequence[Channel],
    centre: Sequence[int],
    spacing: Sequence[float],
    label: np.ndarray | None = None,
) -> Image.Image:
    """An ``image_strip`` of each channel of (C, X, Y, Z), one below the other. Several carry their names."""
    strips = []
    for values, channel in zip(image, channels, strict=True):
        low, high = _CT_DISPLAY if is_ct(channel.modality) else channel.window or (0.0, 1100.0)
        strips.append(strip := _strip((values - low) / (high - low), label, centre, spacing))
        if len(channels) > 1:
            ImageDraw.Draw(strip).text((2, 2), channel.name, fill="yellow", stroke_width=1, stroke_fill="black")
    return Image.fromarray(np.concatenate([np.asarray(strip) for strip in strips]))


def scaled_strips(image: np.ndarray, centre: Sequence[int], spacing: Sequence[float]) -> Image.Image:
    """``channel_strips`` of an image whose channels all run from 0 to about 1000."""
    channels = [Channel(name=f"channel {number}", modality="unknown") for number in range(len(image))]
    return channel_strips(image, channels, centre, spacing)


def label_strip(label: np.ndarray, centre: Sequence[int], spacing: Sequence[float]) -> Image.Image:
    return _strip(None, label, centre, spacing)


def labels_in_slices(label: np.ndarray, centre: Sequence[int]) -> set[int]:
    """Those that a strip shows, without the background."""
    return {int(value) for axis in range(3) for value in np.unique(label.take(centre[axis], axis)) if value}


def contact_sheet(
    panels: Sequence[tuple[str, Image.Image]], *, columns: int, legend: Mapping[int, str] | None = None
) -> Image.Image:
    """Captioned strips, laid out row by row. Below them, each label of ``legend`` has its colour and its name."""
    width = max((strip.width for _, strip in panels), default=3 * _TILE) + 8
    height = max((strip.height for _, strip in panels), default=_TILE) + _CAPTION
    in_column = max(width // _TILE, 1)
    across, bottom, entries = (
        min(columns, len(panels)),
        -(-len(panels) // columns) * height,
        sorted((legend or {}).items()),
    )
    in_row = in_column * across
    sheet = Image.new("RGB", (across * width, bottom + -(-len(entries) // in_row) * _CAPTION))
    for index, (label, name) in enumerate(entries):
        left, top = index % in_row * width // in_column + 2, bottom + index // in_row * _CAPTION + 2
        sheet.paste(tuple(_LABEL_COLOURS[_colour_index(label)].tolist()), (left, top, left + 11, top + 11))
        ImageDraw.Draw(sheet).text((left + 15, top), f"{label} {' '.join(name.split())}"[:26], fill="white")
    for index, (caption, strip) in enumerate(panels):
        left, top = index % columns * width, index // columns * height
        ImageDraw.Draw(sheet).text((left + 2, top + 2), caption, fill="white")
        sheet.paste(strip, (left, top + _CAPTION))
    return sheet
