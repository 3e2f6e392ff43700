"""MetaImage files, read by ITK."""

from pathlib import Path

import numpy as np

from monai_gen.data.io.stored import LPS_TO_RAS, Stored, check_shape, damage_named, formats_extra, grid_affine

METAIMAGE_SUFFIXES = (".mha", ".mhd")


def read_with_itk(path: Path) -> Stored:
    itk = formats_extra("itk", path)
    with damage_named(path, KeyError):
        header = itk.NrrdImageIO.New() if path.suffix.lower() in (".nrrd", ".nhdr") else itk.MetaImageIO.New()
        header.SetFileName(str(path))
        header.ReadImageInformation()
        rank, components = header.GetNumberOfDimensions(), header.GetNumberOfComponents()
        shape = [*map(header.GetDimensions, range(rank)), *[1] * (3 - rank), components]
        check_shape(path, shape)
        # ITK's Python wheels lack most pixel types, but convert any while reading.
        kind = itk.VectorImage[itk.F, rank] if components > 1 else itk.Image[itk.F, rank]
        reader = itk.ImageFileReader[kind].New(FileName=str(path), ImageIO=header)
        reader.Update()
        image = reader.GetOutput()
        array = itk.array_from_image(image).reshape(*shape[-2::-1], components)
    steps = (itk.array_from_matrix(image.GetDirection()) * np.array(image.GetSpacing())).T[:3]
    return Stored(np.moveaxis(array.T, 0, -1), LPS_TO_RAS @ grid_affine(steps, np.array(image.GetOrigin())))
