# Trains a diffusion U-Net on the latents of the autoencoder in OUTPUT_DIR/model. It first encodes what is missing.
data: null
output_dir: output
preset: auto
base_model: null
max_steps: null

stages: [diffusion]
#: use parts/data.yaml
#: use parts/diffusion.yaml
#: use parts/concatenated_mask.yaml
#: use parts/end_of_training.yaml
