"""The commands that each release ran for its fixtures, and that the tests repeat. Paths start at the archive's root."""

from dataclasses import dataclass, field

FIRST, SECOND = RELEASES = ("df8319a", "ca2cf94")
STOPPED_AT = 2

CPU = {"precision": "fp32", "device": "cpu"}
# At this learning rate, four steps move every network's weights well past the tolerance.
SHORT = CPU | {"max_steps": 4, "learning_rate": 0.03, "warmup_steps": 0, "num_previews": 0, "keep_checkpoints": 1}
PHANTOMS = SHORT | {"num_phantoms": 4, "phantom_size": 16}
NETWORKS = {"autoencoder_channels": [2, 2], "unet_channels": [2, 2], "unet_norm_groups": 1, "discriminator_channels": 2}
PIPELINE = NETWORKS | {"mask_embedding_channels": 2, "num_steps": 2, "measures": "intensity"}
MAIN = PHANTOMS | PIPELINE | {"roi_labels": "liver"}
# Enough for an image to depend on its mask, and for a drawn mask to have several labels.
LONGER = {"max_steps": 40, "autoencoder_channels": [4, 4]}
TOKENS = {
    "autoencoder_channels": [1, 2, 2],
    "autoencoder_network::num_embeddings": 8,
    "transformer_width": 12,
    "transformer_depth": 1,
}
STUDENT = {"stages": "student,light_decoder", "num_teacher_samples": 2, "num_compared": 4, "num_steps": 2}
STUDENT |= {
    "student_channels": 2,
    "light_decoder_patches::patch_size": [4] * 3,
    "light_decoder_validation_patches::patch_size": [4] * 3,
}

BASE = "finished/masks"
PHANTOM_FOLDER = f"{BASE}/phantoms/4_of_16x16x16_seed_0"
MASK, SCAN = (f"{PHANTOM_FOLDER}/{kind}sTr/phantom_000.nii.gz" for kind in ("label", "image"))
SAMPLING = CPU | {"seed": 3, "num_steps": 3}
FROM_MASK = SAMPLING | {"masks": MASK}


@dataclass
class Run:
    """A training command, and a generation command for its model. Configs are named as for ``run_config``.

    Args:
        stopped_in: the trainer that got SIGTERM at step ``STOPPED_AT``, if one did.
        steps_left: how many steps all the trainers together then had to go.
        earlier: what differed in a command that had finished in the same folder before.
    """

    configs: list[str]
    settings: dict
    stopped_in: str | None = None
    steps_left: int = 2
    earlier: dict | None = None
    generate: str = "generate"
    sampling: dict = field(default_factory=FROM_MASK.copy)
    releases: tuple[str, ...] = RELEASES


RUNS = {
    "masks": Run(["pipeline"], MAIN | {"num_previews": 1}, "AutoencoderTrainer", steps_left=10),
    "longer_controlnet": Run(
        ["pipeline"],
        MAIN | {"max_steps": None, "autoencoder_steps": 4, "diffusion_steps": 4, "controlnet_steps": 4},
        "ControlNetTrainer",
        earlier={"controlnet_steps": 1},
    ),
    "two_contrasts": Run(
        ["pipeline"], SHORT | PIPELINE | {"data": "contrasts", "channels": [0, 1]}, "ControlNetTrainer"
    ),
    "planned": Run(
        ["pipeline"],
        MAIN | {"preset": "small"},
        "DiffusionTrainer",
        steps_left=6,
        sampling=CPU | {"masks": MASK},
        releases=(SECOND,),
    ),
    "few_steps": Run(
        ["few_steps"],
        SHORT | STUDENT | {"base_model": BASE, "masks": f"{PHANTOM_FOLDER}/labelsTr"},
        "StudentTrainer",
        steps_left=6,
        sampling=CPU | {"masks": MASK},
        releases=(SECOND,),
    ),
    "two_d": Run(["pipeline"], MAIN | {"spatial_dims": 2}, releases=(SECOND,)),
    "covariates": Run(
        ["pipeline", "overlays/covariates", "overlays/ddpm"],
        MAIN,
        sampling=FROM_MASK | {"covariate_values": {"lesion_radius": 4}},
    ),
    "inpainting": Run(
        ["inpainting:pipeline"],
        MAIN | {"roi_labels": "spine"},
        "DiffusionTrainer",
        generate="inpainting:generate",
        sampling=SAMPLING | {"scans": SCAN, "label": MASK},
    ),
    "translation": Run(
        ["translation:pipeline", "translation:overlays/controlnet"],
        MAIN | {"num_samples": 1},
        generate="translation:generate",
        sampling=SAMPLING | {"scans": SCAN, "num_samples": 1},
    ),
    "tokens": Run(
        ["autoregressive:pipeline"],
        PHANTOMS | TOKENS | {"num_samples": 1, "learning_rate": 0.05},
        "TokenTrainer",
        generate="autoregressive:generate",
        sampling=CPU | {"seed": 3},
    ),
    "lora": Run(["pipeline", "overlays/concatenate", "overlays/lora"], MAIN | {"base_model": BASE, "lora_rank": 2}),
    "diffusion_autoencoder": Run(
        ["diffusion_autoencoder"], MAIN, sampling=SAMPLING | {"scans": SCAN}, releases=(FIRST,)
    ),
    "distilled_autoencoder": Run(["distillation"], PHANTOMS | {"base_model": BASE, "student_channels": 2}),
    "follows_masks": Run(["pipeline"], MAIN | LONGER | {"stages": "autoencoder,encode,diffusion,controlnet"}),
    "mask_model": Run(
        ["mask_model"],
        PHANTOMS | NETWORKS | LONGER | {"base_model": BASE, "size_labels": ["liver"]},
        sampling=SAMPLING | {"generate_masks": True, "mask_steps": 2, "anatomy_sizes": {"liver": 0.5}},
    ),
}

_UPGRADE_STEPS = {"mask_steps": "requests::mask_steps"}


def upgraded(settings):
    """The releases' settings under the names that CHANGELOG.md gives for them."""
    return {_UPGRADE_STEPS.get(name, name): value for name, value in settings.items()}
