# Every stage of latent diffusion. mask_model runs only where `stages` names it.

stages: [autoencoder, encode, diffusion, controlnet, generate, evaluate]
#: use parts/data.yaml
#: use parts/autoencoder.yaml
#: use parts/diffusion.yaml
#: use parts/concatenated_mask.yaml
#: use parts/controlnet.yaml
#: use parts/mask_model.yaml
#: use parts/generate_in_run.yaml
#: use parts/report_in_run.yaml
#: use parts/end_of_training.yaml
