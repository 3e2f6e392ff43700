# Generates images, or image/label pairs, from a model folder. With scans, it edits or translates those.
model_dir: output/model
masks: null
output_dir: samples
num_samples: 1
seed: 0
num_steps: null
output_format: nifti

#: use parts/generation.yaml
