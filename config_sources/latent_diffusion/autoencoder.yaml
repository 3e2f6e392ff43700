# Trains an autoencoder on random patches of the scans. It is the first stage of pipeline.yaml.
data: null
output_dir: output
preset: auto
base_model: null
max_steps: null

stages: [autoencoder]
#: use parts/data.yaml
#: use parts/autoencoder.yaml
#: use parts/end_of_training.yaml
