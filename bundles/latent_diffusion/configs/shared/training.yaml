# The data, and what every trainer shares. <preset> takes its value from presets.yaml.
include: [common.yaml, presets.yaml]

preset: tiny              # tiny, small, medium or maisi
planned_recipe: <preset>  # fit its compression, patches, depth and guidance to the data
base_model: null          # a model folder to fine-tune

data: null                # a Decathlon or nnU-Net folder, a data list or a folder of volumes; null is phantoms
data_root: null           # where a list's relative paths start; null is the list's folder
image_pattern: null       # where the scans are under data, as a path with {patient}, {case}, {contrast} and *
label_pattern: null       # where the labels are under data, as a path with {patient}, {case}, {label} and *
latents_dir: null         # where MAISI's NAME_emb.nii.gz files for the listed scans are
channels: null            # which contrasts to use, by index or name; null is all
label_names: null         # a table of ids and names, or a file with one
label_order: []           # names that win where masks overlap, the last over all others
drop_labels: []           # names to read as background
aliases: {}               # label names, each with the label that it is read as, such as {GTV_1: GTV}
label_bits: 8             # labels run from 0 to 2**label_bits - 1
roi_labels: []            # lesions, by id or name
conditions: [spacing, modality]   # and region, position
text_column: null         # a column of the data list with a sentence for each case
covariates: []            # columns with a number or a category
categorical: []           # those of them whose numbers are only names, such as site ids
spatial_dims: 3           # 2 for pictures, and for the slices of stacks
target_spacing: null      # in mm: one value, one for each axis, or median; null resamples nothing
ct_window: [-1000, 1000]
mr_percentiles: [0, 99.5]
val_fraction: 0.15
fold: null                # hold out the cases with this fold instead
group_by: null            # what else tells patients apart: a column, or a regular expression on the name
num_phantoms: 40
phantom_size: [48, 48, 32]

max_steps: null           # these three replace every stage's own value
batch_size: null
learning_rate: null
time_budget: null         # minutes for the whole run, which then sets the steps by this machine's speed
optimizer: <preset>
accumulation_steps: 1
warmup_steps: <preset>
max_grad_norm: 1.0
ema_decay: <preset>
max_bad_steps: 10
activation_checkpointing: false
compile: false
num_workers: <preset>

validation_interval: <preset>
max_validation_cases: <preset>
keep_best: false          # store the best validated weights, not the last
patience: null            # stop a stage after this many validations in a row without a better score
preview_interval: <preset>
num_previews: 2
preview_guidance: [1, 2, 4]
log_interval: 10
checkpoint_interval: <preset>
checkpoint_seconds: <preset>
keep_checkpoints: 2
train_handlers: []        # your own, for every trainer

recipe_planner: $monai_gen.planning.plan_recipe if @planned_recipe else None
step_planner: $monai_gen.planning.TimeBudget(@time_budget) if @time_budget else None

model:
  _target_: monai_gen.recipes.ModelInTraining
  output_dir: "@output_dir"
  base_model: "@base_model"
  seed: "@seed"

data_list:
  _target_: monai_gen.data.read_data_list
  source: $@data or monai_gen.data.write_phantoms(@output_dir / 'phantoms', count=@num_phantoms, shape=@phantom_size, described=bool(@text_column or @covariates))
  modality: "@modality"
  channels: "@channels"
  data_root: "@data_root"
  latents_dir: "@latents_dir"
  label_order: "@label_order"
  drop_labels: "@drop_labels"
  image_pattern: "@image_pattern"
  label_pattern: "@label_pattern"
  aliases: "@aliases"

dataset:
  _target_: monai_gen.data.check_data
  data_list: "@data_list"
  intensity: $@model.intensity_rule(@ct_window, @mr_percentiles)
  label_names: "@label_names"
  base_label_names: $@model.base_manifest.labels.names
  earlier_label_names: $@model.earlier_label_names
  label_bits: $@model.label_bits(@label_bits)
  roi_labels: "@roi_labels"
  conditions: $@model.conditions(@conditions)
  text_column: "@text_column"
  covariates: "@covariates"
  categorical: "@categorical"
  base_columns: $@model.base_columns
  spatial_dims: $@model.spatial_dims(@spatial_dims)
  target_spacing: $@model.target_spacing(@target_spacing)
  val_fraction: "@val_fraction"
  fold: "@fold"
  group_by: "@group_by"
  seed: "@seed"
  run_dir: "@output_dir"
  memory: $@output_dir / 'cache' / 'checked.json'
