# Trains a model of label maps, and adds it to a copy of base_model. New pairs then need no real mask.
data: null
output_dir: output
preset: auto
base_model: null
max_steps: null
size_labels: []

stages: [mask_model]
#: use parts/data.yaml
#: use parts/mask_model.yaml
#: use parts/end_of_training.yaml

dataset::conditions: []
