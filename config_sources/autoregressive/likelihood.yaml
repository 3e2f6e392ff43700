# Writes a map of a token model's surprise for each scan, under OUTPUT_DIR/likelihood. High values are unusual.
model_dir: output/model
scans: null
output_dir: output

stages: [likelihood]
#: use parts/stored_model.yaml
#: use parts/token_sampling.yaml
#: use parts/likelihood.yaml
#: use parts/end.yaml
dataset_dir: "@scans"
dataset: "@scans"
network_def: $Networks.of(@model)
