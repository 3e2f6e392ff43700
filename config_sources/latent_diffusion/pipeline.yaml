# From scans to a model, synthetic image/label pairs and a report on them.
# From top to bottom: settings, data, recipe and inferer, and then each stage's networks, handlers and engine.
data: null
output_dir: output
preset: auto
modality: null
base_model: null
time_budget: null
max_steps: null
roi_labels: []

#: use parts/pipeline.yaml
