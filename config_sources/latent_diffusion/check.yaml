# Lists every problem in the data, and whatever else pipeline.yaml would refuse with the same settings.
# It trains nothing. It is pipeline.yaml with another last line.
data: null
output_dir: output
preset: auto
modality: null
base_model: null
time_budget: null
max_steps: null
roi_labels: []

#: use parts/pipeline.yaml
run: [$monai_gen.runner.Pipeline().check()]
