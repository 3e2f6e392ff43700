# Trains a transformer that predicts each token of a VQ autoencoder's latent from those before it.
data: null
output_dir: output
preset: auto
base_model: null
max_steps: null

stages: [transformer]
#: use parts/data.yaml
model::latent_space: null
#: use parts/transformer.yaml
#: use parts/end_of_training.yaml
