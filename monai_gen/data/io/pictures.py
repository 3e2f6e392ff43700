"""Contact sheets: three orthogonal slices of each volume, or a picture itself. The patient's left is on the left."""

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from monai_gen.data.modality import Channel, is_ct
from monai_gen.files import atomic_path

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


def _strip(
    volume: np.ndarray, centre: Sequence[int], spacing: Sequence[float], colours: np.ndarray | None
) -> Image.Image:
    single = 1 in volume.shape  # It may be a picture, which has no left or right of a patient.
    axes, side = ([2 - volume.shape[::-1].index(1)], _SINGLE_TILE) if single else ([2, 1, 0], _TILE)
    strip = Image.new("RGB", (len(axes) * side, side))
    for column, axis in enumerate(axes):
        plane = np.rot90(volume.take(centre[axis], axis))
        extent = np.delete(np.multiply(volume.shape, spacing), axis)
        size = np.maximum(extent / extent.max() * (side - 2), 1).astype(int)
        pixels = (plane.clip(0, 1) * 255).astype(np.uint8) if colours is None else colours[_colour_index(plane)]
        tile = Image.fromarray(pixels).resize((size[0], size[1]), Image.Resampling.NEAREST)
        strip.paste(tile, (column * side + (side - size[0]) // 2, (side - size[1]) // 2))
        letters = "" if single else "LR" if axis else "PA"
        for text, left, anchor in zip(letters, (2, side - 3), ("lm", "rm"), strict=False):
            place = column * side + left, side // 2
            ImageDraw.Draw(strip).text(place, text, fill="yellow", anchor=anchor, stroke_width=1, stroke_fill="black")
    return strip


def image_strip(image: np.ndarray, modality: str, centre: Sequence[int], spacing: Sequence[float]) -> Image.Image:
    """Axial, coronal and sagittal slices of an (X, Y, Z) RAS image in output units."""
    return channel_strips(image[None], [Channel(name=modality, modality=modality)], centre, spacing)


def channel_strips(
    image: np.ndarray, channels: Sequence[Channel], centre: Sequence[int], spacing: Sequence[float]
) -> Image.Image:
    """An ``image_strip`` of each channel of (C, X, Y, Z), one below the other. Several carry their names."""
    strips = []
    for values, channel in zip(image, channels, strict=True):
        low, high = _CT_DISPLAY if is_ct(channel.modality) else channel.window or (0.0, 1100.0)
        strips.append(strip := _strip((values - low) / (high - low), centre, spacing, None))
        if len(channels) > 1:
            ImageDraw.Draw(strip).text((2, 2), channel.name, fill="yellow", stroke_width=1, stroke_fill="black")
    return Image.fromarray(np.concatenate([np.asarray(strip) for strip in strips]))


def scaled_strips(image: np.ndarray, centre: Sequence[int], spacing: Sequence[float]) -> Image.Image:
    """``channel_strips`` of an image whose channels all run from 0 to about 1000."""
    channels = [Channel(name=f"channel {number}", modality="unknown") for number in range(len(image))]
    return channel_strips(image, channels, centre, spacing)


def label_strip(label: np.ndarray, centre: Sequence[int], spacing: Sequence[float]) -> Image.Image:
    return _strip(label, centre, spacing, _LABEL_COLOURS)


def labels_in_slices(label: np.ndarray, centre: Sequence[int]) -> set[int]:
    """Those that ``label_strip`` shows, without the background."""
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


def write_picture(path: Path, picture: Image.Image) -> None:
    with atomic_path(path) as partial:
        picture.save(partial)
