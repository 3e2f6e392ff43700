# Trains a VQ autoencoder and a transformer over its tokens. Then it samples, and maps held-out scans' likelihood.
data: null
output_dir: output
preset: auto
max_steps: null
num_samples: 4

stages: [autoencoder, encode, transformer, generate, likelihood]
#: use parts/data.yaml
model::latent_space: null
#: use parts/autoencoder.yaml
#: use ../bundles/latent_diffusion/configs/overlays/vq.yaml
#: use parts/transformer.yaml
#: use parts/generate_in_run.yaml
#: use parts/likelihood.yaml
#: use parts/end_of_training.yaml
masks: null
held_out_cases: $(@dataset.validation or @dataset.train)[:@recipe.max_masks]
sampling_denoiser: $@model.token_model(@device, text_encoder=@sentence_encoder)
likelihood_mapper::cases: "@held_out_cases"
