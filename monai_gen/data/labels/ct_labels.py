"""MAISI's CT label vocabulary, and what it says about a mask."""

from collections.abc import Collection

from monai_gen.errors import UserError

BODY_LABEL = 200
# The mask models can draw it. It is not in LABEL_NAMES, since MAISI offers its id for fine-tuning.
KIDNEY_MASS = 129
MASK_MODEL_NAMES = {KIDNEY_MASS: "kidney mass"}


def _names() -> dict[int, str]:
    names = {
        0: "background", 1: "liver", 3: "spleen", 4: "pancreas", 5: "right kidney", 6: "aorta",
        7: "inferior vena cava", 8: "right adrenal gland", 9: "left adrenal gland", 10: "gallbladder",
        11: "esophagus", 12: "stomach", 13: "duodenum", 14: "left kidney", 15: "bladder",
        17: "portal vein and splenic vein", 19: "small bowel", 22: "brain", 23: "lung tumor", 24: "pancreatic tumor",
        25: "hepatic vessel", 26: "hepatic tumor", 27: "colon cancer primaries", 28: "left lung upper lobe",
        29: "left lung lower lobe", 30: "right lung upper lobe", 31: "right lung middle lobe",
        32: "right lung lower lobe", 57: "trachea", 62: "colon", 97: "sacrum", 108: "left atrial appendage",
        109: "brachiocephalic trunk", 114: "costal cartilages", 115: "heart", 118: "prostate", 119: "pulmonary vein",
        120: "skull", 121: "spinal cord", 122: "sternum", 125: "superior vena cava", 126: "thyroid gland",
        127: "vertebrae S1", 128: "bone lesion", 132: "airway", BODY_LABEL: "body",
    }  # fmt: skip
    paired = {
        58: "iliac artery", 60: "iliac vena", 87: "humerus", 89: "scapula", 91: "clavicula", 93: "femur", 95: "hip",
        98: "gluteus maximus", 100: "gluteus medius", 102: "gluteus minimus", 104: "autochthon", 106: "iliopsoas",
        110: "brachiocephalic vein", 112: "common carotid artery", 116: "kidney cyst", 123: "subclavian artery",
    }  # fmt: skip
    for left, name in paired.items():
        names[left], names[left + 1] = f"left {name}", f"right {name}"
    spine = [f"{part}{number}" for part, count in (("L", 5), ("T", 12), ("C", 7)) for number in range(count, 0, -1)]
    names.update({33 + index: f"vertebrae {name}" for index, name in enumerate(spine)})
    for rib in range(1, 13):
        names[62 + rib], names[74 + rib] = f"left rib {rib}", f"right rib {rib}"
    return dict(sorted(names.items()))


LABEL_NAMES = _names()
LUNG_LOBES = (28, 29, 30, 31, 32)
BONES = (*range(33, 57), *range(63, 98), 120, 122, 127)
TUMORS = (23, 24, 26, 27, 128)
# The labels that each lesion lies in.
LESION_HOSTS = {23: LUNG_LOBES, 24: (4,), 26: (1,), 27: (62,), 116: (14,), 117: (5,)}
REGIONS = {"head": (22, 120), "chest": LUNG_LOBES, "abdomen": (1, 2, 3, 4, 5, 14), "lower": (93, 94)}
_REGION_SPELLINGS = {"head and neck": "head", "neck": "head", "thorax": "chest", "pelvis": "lower"}


def region_index(name: str) -> int:
    """0 to 3, from head to foot."""
    key = name.strip().lower().replace("_", " ").partition("/")[0]
    key = _REGION_SPELLINGS.get(key, key)
    if key not in REGIONS:
        raise UserError(f"body_region has '{name}'. Use {', '.join(REGIONS)}.")
    return list(REGIONS).index(key)


def regions_present(labels: Collection[int]) -> list[int]:
    return [index for index, members in enumerate(REGIONS.values()) if any(label in labels for label in members)]


def region_vectors(regions: Collection[int]) -> dict[str, list[float]]:
    """The one-hot top and bottom regions under the keys of MAISI's data lists; empty if there is no region."""
    ends = {"top_region_index": min(regions), "bottom_region_index": max(regions)} if regions else {}
    return {key: [float(index == end) for index in range(len(REGIONS))] for key, end in ends.items()}
