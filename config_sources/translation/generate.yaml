# Translates or restores real scans, or fills in their missing contrasts.
# Several samples of a scan also give a mean and an uncertainty map.
model_dir: output/model
scans: null
output_dir: samples
source_contrasts: null
target_contrasts: null
num_samples: $1 if roles_of(@model.manifest) else 4
spacing: null

#: use parts/generation.yaml
