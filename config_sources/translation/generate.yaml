# Translates or restores real scans. Several samples of a scan also give a mean and an uncertainty map.
model_dir: output/model
scans: null
output_dir: samples
num_samples: 4
spacing: null

#: use parts/generation.yaml
