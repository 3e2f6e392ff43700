# The model folder, the data and the recipe of a run that trains on scans.

accept_changes: false
time_budget: null
#: use parts/start.yaml

# === Data
# OUTPUT_DIR/model, which each stage adds to. It starts as a copy of base_model.
model:
  _target_: monai_gen.weights.families.model_in_training.ModelInTraining
  output_dir: "@output_dir"
  base_model: "@base_model"
  latent_space: "@latent_space"
  seed: "@seed"

scans_to_read: $@data or monai_gen.data.write_phantoms(Path(@output_dir, 'phantoms'), count=@num_phantoms, shape=@phantom_size, described=bool(@text_column or @covariates))

data_list:
  _target_: monai_gen.data.read_data_list
  source: "@scans_to_read"
  data_root: "@data_root"
  image_pattern: "@image_pattern"
  label_pattern: "@label_pattern"
  latents_dir: "@latents_dir"
  modality: "@modality"
  channels: "@channels"
  aliases: "@aliases"
  label_order: "@label_order"
  drop_labels: "@drop_labels"

# Reads and checks every case, and splits the patients. What a base model has fixed wins over a setting.
dataset:
  _target_: monai_gen.data.check_data
  data_list: "@data_list"
  intensity: $@model.intensity_rule(@ct_window, @mr_percentiles)
  spatial_dims: $@model.spatial_dims(@spatial_dims)
  target_spacing: $@model.target_spacing(@target_spacing)
  label_names: "@label_names"
  base_label_names: $@model.base_manifest.labels.names
  earlier_label_names: $@model.earlier_label_names
  label_bits: $@model.label_bits(@label_bits)
  roi_labels: "@roi_labels"
  conditions: $@model.conditions(@conditions or [])
  text_column: "@text_column"
  covariates: "@covariates"
  categorical: "@categorical"
  base_columns: $@model.base_columns
  base_scans: $@model.base and @model.base.training_cases
  val_fraction: "@val_fraction"
  fold: "@fold"
  group_by: "@group_by"
  seed: "@seed"
  run_dir: $Path(@output_dir)
  memory: $Path(@output_dir, 'cache/checked.json')

# === The recipe
# Sizes, steps and rates, from the preset and the scans. A run prints it, and keeps it in records/recipe.json.
# To fix one of its values, add it as an argument here, or give it as a flag, such as --warmup_steps 100.
recipe:
  _target_: monai_gen.runner.plan_recipe
  survey: $monai_gen.runner.Survey.of(@dataset, @model, @stages)
  preset: "@preset"
  batch_size: "@batch_size"
  conditions: "@conditions"

#: use parts/sampling.yaml
