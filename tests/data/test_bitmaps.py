import numpy as np
import pytest
from PIL import Image

from monai_gen.data import check_data, read_data_list, read_image, read_label
from monai_gen.data.io.listing import list_volumes
from monai_gen.errors import UserError
from tests.support import save_nifti

GREY = np.arange(0, 240, 5, np.uint8).reshape(6, 8)
LABEL = GREY // 90


def saved(path, pixels, mode=None, **options):
    picture = Image.fromarray(pixels)
    (picture.convert(mode) if mode else picture).save(path, **options)
    return path


def as_drawn(volume):
    """As the contact sheet lays out an axial slice."""
    assert volume.shape[2] == 1
    return np.rot90(volume.to_ras().array[:, :, :, 0], axes=(1, 2)).squeeze()


@pytest.mark.parametrize(
    ("name", "pixels", "mode"),
    [
        *[("a.png", GREY, mode) for mode in ("L", "RGB", "RGBA", "LA", "P")],
        ("a.PNG", GREY * np.uint16(250), None),
        ("a.tif", GREY / np.float32(7), None),
        ("a.bmp", GREY, "RGB"),
    ],
)
def test_a_picture_is_one_slice_the_right_way_up(name, pixels, mode, tmp_path):
    assert np.array_equal(as_drawn(read_image(saved(tmp_path / name, pixels, mode))), pixels)


def test_a_photograph_is_turned_as_a_viewer_turns_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = saved(tmp_path / "a.jpg", np.rot90(GREY), exif=exif, quality=100)
    np.testing.assert_allclose(as_drawn(read_image(path)), GREY, atol=2)


def test_a_palette_gives_a_label_its_indices_and_a_scan_its_colours(tmp_path):
    palette, picture = np.array([[0, 0, 9], [200, 0, 0], [0, 100, 0]], np.uint8), Image.fromarray(LABEL)
    picture.putpalette(palette.tobytes())
    picture.save(tmp_path / "a.png")
    assert np.array_equal(as_drawn(read_label(tmp_path / "a.png")), LABEL)
    assert np.array_equal(as_drawn(read_image(tmp_path / "a.png", [0, 1, 2])), np.moveaxis(palette[LABEL], -1, 0))
    assert np.array_equal(as_drawn(read_label(saved(tmp_path / "b.png", LABEL > 0))), LABEL > 0)


def test_pictures_that_cannot_be_read_rightly_are_refused(tmp_path):
    (tmp_path / "cut.png").write_bytes(saved(tmp_path / "a.png", GREY).read_bytes()[:50])
    for path, cause in {
        saved(tmp_path / "a.jpg", LABEL): "JPEG",
        saved(tmp_path / "b.png", np.dstack([LABEL, GREY, GREY])): "colour",
        saved(tmp_path / "c.tif", LABEL, save_all=True, append_images=[Image.fromarray(LABEL)]): "stack of 2",
        tmp_path / "cut.png": "truncated",
    }.items():
        with pytest.raises(UserError, match=f"{path.name}.*{cause}"):
            read_label(path)


def test_pictures_are_cases_only_where_there_is_no_volume(tmp_path):
    picture = saved(tmp_path / "a.png", GREY)
    assert list_volumes(tmp_path) == [picture]
    (tmp_path / "patient").mkdir()
    save_nifti(tmp_path / "patient/b.nii", GREY[..., None])
    assert picture not in list_volumes(tmp_path)


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 1), (6, 8, 1, 1)])
def test_a_single_nifti_slice_is_read(shape, tmp_path):
    assert np.array_equal(read_image(save_nifti(tmp_path / "a.nii", GREY.reshape(shape))).array, GREY[None, ..., None])


def test_a_grey_file_gives_three_channels_to_a_colour_set(tmp_path):
    for mode in ("L", "RGB"):
        assert np.array_equal(as_drawn(read_image(saved(tmp_path / "a.png", GREY, mode), [0, 1, 2])), [GREY] * 3)


def masks_checked(folder, masks, **options):
    for kind in ("images", "masks"):
        (folder / kind).mkdir(exist_ok=True)
    for number, mask in enumerate(masks):
        saved(folder / f"images/{number}.png", GREY + np.uint8(number))
        saved(folder / f"masks/{number}.png", mask)
    return check_data(read_data_list(folder, modality="unknown"), spatial_dims=2, val_fraction=0, **options)


def test_white_is_one_label_in_masks_of_any_depth(tmp_path):
    white = (LABEL > 0) * np.uint8(255)
    data = masks_checked(tmp_path, [white > 0, white])
    assert all(np.array_equal(as_drawn(data.network_label(case)), LABEL > 0) for case in data.train)
    assert masks_checked(tmp_path, [white > 0, white], label_names={255: "disc"}).labels == [0, 255]
    assert masks_checked(tmp_path, [white, white]).labels == [0, 255]
    with pytest.raises(UserError, match="some have 1 .* others 255"):
        masks_checked(tmp_path, [white // 255, white])
    assert masks_checked(tmp_path, [white // 255, white], label_names={1: "cup", 255: "disc"}).labels == [0, 1, 255]
