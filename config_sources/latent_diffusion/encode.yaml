# Encodes every scan into the latent cache, and stores the latents' statistics in the model. It follows autoencoder.yaml.
data: null
output_dir: output
preset: auto
base_model: null

stages: [encode]
#: use parts/data.yaml
#: use parts/encode.yaml
#: use parts/end_of_training.yaml
