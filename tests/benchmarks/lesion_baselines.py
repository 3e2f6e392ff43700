"""Other ways to give a scan a lesion. Each takes the real image and labels, and the labels with our new lesion."""

import numpy as np
from scipy import ndimage

IN_PLANE = ndimage.generate_binary_structure(2, 1)[..., None]


def surroundings(label, lesion, lesions, host):
    """The healthy voxels near a lesion, in the host's label if it has one."""
    ring = ndimage.binary_dilation(lesion, IN_PLANE, 5) & ~ndimage.binary_dilation(lesion, IN_PLANE)
    ring &= ~np.isin(label, lesions)
    return ring & (label == host) if (ring & (label == host)).any() else ring


def unit(image):
    """Each channel's deviation in the middle of the scan."""
    x, y = (slice(size // 3, -size // 3) for size in image.shape[1:3])
    return image[:, x, y].std((1, 2, 3))


class HandCrafted:
    """Our shapes and hosts, with a soft edge, cloudy texture, and a contrast like the real lesions' in each label."""

    def __init__(self, pairs, lesions, host):
        self.lesions, self.contrasts, textures = lesions, {own: [] for own in lesions}, []
        for image, label in pairs:
            if (lesion := np.isin(label, lesions)).any():
                ring, scale = image[:, surroundings(label, lesion, lesions, host)], unit(image)
                textures.append(np.sqrt((image[:, lesion].var(1) - ring.var(1)).clip(0)) / scale)
                for own in np.unique(label[lesion]):
                    self.contrasts[own].append((image[:, label == own].mean(1) - np.median(ring, 1)) / scale)
        self.texture = np.mean(textures, 0)

    def __call__(self, image, label, ours, rng):
        new, change = ours != label, np.zeros(image.shape, np.float32)
        clouds = ndimage.gaussian_filter(rng.standard_normal(label.shape), (2, 2, 0))
        for own in np.unique(ours[new]):
            contrast = rng.normal(np.mean(self.contrasts[own], 0), np.std(self.contrasts[own], 0))
            where = new & (ours == own)
            change[:, where] = contrast[:, None] + self.texture[:, None] * clouds[where] / clouds.std()
        return image + ndimage.gaussian_filter(change, (0, 0.8, 0.8, 0)) * unit(image)[:, None, None, None], ours


class CopyPaste:
    """A real lesion where ours would be: turned and scaled to fit the host, matched in intensity, and feathered."""

    POSES = 150

    def __init__(self, pairs, lesions, host):
        self.lesions, self.host, self.donors = lesions, host, []
        for image, label in pairs:
            if (lesion := np.isin(label, lesions)).any():
                level = np.median(image[:, surroundings(label, lesion, lesions, host)], 1)
                relative = (image - level[:, None, None, None]) / unit(image)[:, None, None, None]
                self.donors.append((relative, label, np.argwhere(ndimage.binary_dilation(lesion, IN_PLANE, 2))))

    def pose(self, points, wanted, label, target, rng):
        """The matrix and offset under which the donor's anatomy agrees best with the host's."""
        angle, matrices = rng.uniform(0, 2 * np.pi, self.POSES), np.tile(np.eye(3), (self.POSES, 1, 1))
        turns = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], 1).reshape(-1, 2, 2)
        matrices[:, :2, :2] = turns * rng.uniform(0.75, 1.3, (self.POSES, 1, 2)) * [1, rng.choice((-1, 1))]
        offsets = target - matrices @ points.mean(0) + rng.normal(size=(self.POSES, 3)) * (3, 3, 0.5)
        offsets[:, 2] = offsets[:, 2].round()
        some = rng.integers(len(points), size=200)
        moved = np.rint(points[some] @ matrices.transpose(0, 2, 1) + offsets[:, None]).astype(int)
        best = (label[*moved.clip(0, np.subtract(label.shape, 1)).transpose(2, 0, 1)] == wanted[some]).sum(1).argmax()
        return matrices[best], offsets[best]

    def __call__(self, image, label, ours, rng):
        relative, donor, points = self.donors[rng.integers(len(self.donors))]
        wanted = np.where(np.isin(donor[*points.T], self.lesions), self.host, donor[*points.T])
        matrix, offset = self.pose(points, wanted, label, np.argwhere(ours != label).mean(0), rng)
        back = np.linalg.inv(matrix), -np.linalg.solve(matrix, offset), label.shape
        moved = ndimage.affine_transform(donor, *back, order=0)
        if not (lesion := np.isin(moved, self.lesions) & (label == self.host)).any():
            return image, label
        level = np.median(image[:, surroundings(label, lesion, self.lesions, self.host)], 1)
        pasted = np.stack([ndimage.affine_transform(own, *back, order=1, mode="nearest") for own in relative])
        pasted = pasted * unit(image)[:, None, None, None] + level[:, None, None, None]
        weight = (1.5 * ndimage.gaussian_filter(lesion.astype(np.float32), (0.8, 0.8, 0))).clip(max=1)
        return image + weight * (pasted - image), np.where(lesion, moved, label)


def with_contrast(image, label, wanted, before):
    """A network's lesion with its own texture, and in each new label the mean intensity of the image ``wanted``."""
    change, new = np.zeros(image.shape, np.float32), label != before
    for own in np.unique(label[new]):
        where = new & (label == own)
        change[:, where] = (wanted - image)[:, where].mean(1, keepdims=True)
    return image + ndimage.gaussian_filter(change, (0, 0.6, 0.6, 0)), label
