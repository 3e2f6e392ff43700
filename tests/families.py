"""The configs and settings that train each model family in a few seconds."""

import warnings

from monai.bundle import ConfigWorkflow

DATA = {"max_steps": 4, "num_phantoms": 4, "phantom_size": 16, "warmup_steps": 0, "num_previews": 0}
DATA |= {"precision": "fp32", "device": "cpu", "checkpoint_interval": 1}
UNET = DATA | {"autoencoder_channels": [4, 4], "unet_channels": [4, 8], "discriminator_channels": 2}
WHOLE = UNET | {"mask_embedding_channels": 4, "num_steps": 2, "roi_labels": "liver", "measures": "intensity"}
MASKS = DATA | {"mask_model_channels": [4, 8]}
TOKENS = {"autoencoder_channels": [1, 4, 4], "transformer_width": 12, "transformer_depth": 1}
TOKENS |= {"autoencoder_network::num_embeddings": 8}
TOKENS |= {"autoencoder_learning_rate": 0.05}  # Four slower steps leave every sample at the floor of the CT window.
_MAIN = "latent_diffusion/configs/"

# The configs and their settings. A base_model is the run of "masks".
FAMILIES = {
    "masks": ([f"{_MAIN}pipeline.yaml"], WHOLE | {"controlnet_trainer::time_shift": 2}),
    "covariates": ([f"{_MAIN}pipeline.yaml", f"{_MAIN}overlays/covariates.yaml", f"{_MAIN}overlays/ddpm.yaml"], WHOLE),
    "inpainting": (["inpainting/configs/pipeline.yaml"], WHOLE | {"roi_labels": "spine"}),
    "translation": (
        ["translation/configs/pipeline.yaml", "translation/configs/overlays/controlnet.yaml"],
        WHOLE | {"num_samples": 1},
    ),
    "lora": (
        [f"{_MAIN}pipeline.yaml", f"{_MAIN}overlays/concatenate.yaml", f"{_MAIN}overlays/lora.yaml"],
        WHOLE | {"base_model": None},
    ),
    "code": ([f"{_MAIN}diffusion_autoencoder.yaml"], WHOLE),
    "tokens": (["autoregressive/configs/pipeline.yaml"], DATA | TOKENS | {"num_samples": 1}),
    "student": ([f"{_MAIN}distillation.yaml"], DATA | {"base_model": None}),
    "mask_model": ([f"{_MAIN}mask_model.yaml"], MASKS | {"base_model": None}),
}


def workflow(bundles, files, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = ConfigWorkflow([str(bundles / file) for file in files], logging_file=False, **settings)
    made.initialize()
    return made


def train(bundles, family, stored, output_dir, **more):
    files, settings = FAMILIES[family]
    base = {"base_model": stored / "masks/whole"} if "base_model" in settings else {}
    workflow(bundles, files, output_dir=output_dir, **settings | base | more).run()
