"""Real and inserted lesions in held-out 3D scans: python -m tests.benchmarks.lesion_pictures DATA FOLDER

DATA is the folder of the multiple sclerosis or of the sarcoma patients.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

import monai_gen
from monai_gen.data import Volume, read_data_list
from monai_gen.utils.files import write_json

SIDE = 210


def listing(data):
    patients = sorted(data.iterdir())
    if (patients[0] / "FLAIR.nii.gz").exists():
        names, head, held_out = ("FLAIR.nii.gz", "lesion.nii.gz"), {"modality": "FLAIR"}, 1
    else:
        names, head, held_out = ("CT_image.nii.gz", "CT_mask.nii.gz"), {"modality": "CT"}, 3
    rows = [{"image": path / names[0], "label": path / names[1], "patient": path.name} for path in patients]
    return head | {"labels": {1: "lesion"}, "training": rows[held_out:], "validation": rows[:held_out]}


def panel(caption, image, outlined, centre, window, spacing, width_mm):
    """An axial and a coronal cut through ``centre``."""
    picture = Image.new("RGB", (SIDE, 2 * SIDE))
    for row, axis in enumerate((1, 2)):
        offsets = np.linspace(-width_mm, width_mm, SIDE) / 2
        points = np.ones((3, SIDE, SIDE)) * np.reshape(centre, (3, 1, 1))
        points[0] += offsets / spacing[0]
        points[axis] -= offsets[:, None] / spacing[axis]
        grey = ndimage.map_coordinates(image, points, order=1, cval=window[0])
        colours = np.repeat(np.interp(grey, window, (0, 255))[..., None], 3, 2)
        inside = ndimage.map_coordinates(outlined.view(np.uint8), points, order=0) > 0
        colours[ndimage.binary_dilation(inside, iterations=4) & ~ndimage.binary_dilation(inside, iterations=3)] = (
            255,
            190,
            0,
        )
        picture.paste(Image.fromarray(colours.astype(np.uint8)), (0, row * SIDE))
    ImageDraw.Draw(picture).text((4, 2), caption, stroke_width=1, stroke_fill="black")
    return np.asarray(picture)


def middle_of_piece(mask, rank):
    pieces, _ = ndimage.label(mask)
    order = np.argsort(-np.bincount(pieces.ravel())[1:]) + 1
    points = np.argwhere(pieces == order[min(rank, len(order) - 1)])
    return points[np.linalg.norm(points - points.mean(0), axis=1).argmin()]


def main(data, folder):
    write_json(folder / "data.json", content := listing(data))
    model = monai_gen.train("inpainting", data=folder / "data.json", stages="lesions", output_dir=folder)
    held_out = {row["image"] for row in content["validation"]}
    cases = [case for case in read_data_list(folder / "data.json").cases if case.images[0] in held_out]
    columns = []
    for number, case in enumerate(cases):
        scan, sample = case.read_image(), model.generate(case.images[0], label=case.label, index=number)
        real = case.read_label(scan.shape, scan.affine).array[0] > 0
        image, label = (Volume(x.numpy(), x.affine.numpy()).to_ras().array[0] for x in (sample.image, sample.label))
        new, is_ct = (label > 0) & ~real, content["modality"] == "CT"
        view = ((-120, 160), scan.spacing, 200) if is_ct else ((0, 1.2 * np.percentile(image, 99.9)), scan.spacing, 70)
        print(case.name, "got lesions of these cubic mm:", sample.record["lesion_mm3"])
        for rank in range(3 // len(cases)):
            columns.append(panel("real", scan.array[0], real, middle_of_piece(real, 2 * rank), *view))
            columns.append(panel("inserted", image, new, middle_of_piece(new, 2 * rank), *view))
    Image.fromarray(np.hstack(columns)).save(folder / "picture.png")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
