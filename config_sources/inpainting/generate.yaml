# Edits real scans: it inserts lesions, removes them, or extends the field of view.
model_dir: output/model
scans: null
label: null
edit: insert
output_dir: samples
num_samples: 1
lesion_mask: null
host_labels: []

#: use parts/generation.yaml
#: use parts/optional_network.yaml
