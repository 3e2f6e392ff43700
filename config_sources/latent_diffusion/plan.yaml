# The time, memory and disk that pipeline.yaml will take with the same settings.
# It keeps nothing that it trains. It is pipeline.yaml with another last line.
data: null
output_dir: output
preset: auto
modality: null
base_model: null
time_budget: null
max_steps: null
roi_labels: []
gpu_memory_gb: null
gpu_precision: bf16

#: use parts/pipeline.yaml
run: [$monai_gen.runner.plan_run()]
