# Trains a model of label maps, and adds it to a copy of base_model. New pairs then need no real mask.

# === Usual settings
data: null                  # A folder of scans or a data list; null is the built-in phantoms.
output_dir: output          # The folder that the results go to.
# The recipe's size: tiny, small, medium, maisi, or auto, which follows time_budget and is tiny without.
preset: auto
base_model: null            # A model folder to start from.
max_steps: null             # Number of steps of every stage; null is the recipe's.
size_labels: []             # The labels whose sizes a mask model can be asked for; empty is all.

# === Further settings: the run
stages: [mask_model]        # The stages to run.
seed: 0                     # The seed of the weights, the split, training noise and samples.
accept_changes: false       # Continue a run although its data or settings have changed.
device: auto                # The device, such as cuda:1; auto takes CUDA, then MPS, then the CPU.
precision: auto             # The precision: auto, fp32, bf16 or fp16.
compile: false              # Use torch.compile: in training, or in generate.yaml for sampling.

# === Further settings: data
data_root: null             # The folder where a list's relative paths start; null is the list's own.
image_pattern: null         # Where the scans lie under data, such as {patient}/{contrast}.nii.gz.
label_pattern: null         # Where the labels lie under data, such as {patient}/masks/{label}.nrrd.
latents_dir: null           # The folder with MAISI's latents of the listed scans.
modality: null              # The modality, such as ct or mri_t1; null is the data's or the model's.
channels: null              # The contrasts to use, by name or counted from 0; null is all.
spatial_dims: 3             # 3 for volumes, or 2 for pictures and the slices of stacks.
target_spacing: null        # The spacing in mm to resample to, or median; null resamples nothing.
ct_window: null             # The HU that become 0 and 1; null is the base model's, or -1000,1000.
mr_percentiles: null        # The percentiles that become 0 and 1; null is the base model's, or 0,99.5.
val_fraction: 0.15          # The share of patients that is held out of training.
fold: null                  # Hold out the cases with this number in their fold column.
group_by: null              # A column, or a regular expression on names, that tells patients apart.
num_phantoms: 40            # Number of built-in phantoms, which are used when there is no data.
phantom_size: [48, 48, 32]  # Size of the built-in phantoms in voxels.

# === Further settings: labels and columns
label_names: null           # A table of label ids and names, or a file with one.
aliases: {}                 # Names that are read as another label, such as {GTV_1: GTV}.
label_order: []             # Labels that win where masks overlap, the last over all others.
drop_labels: []             # Names of labels to read as background.
roi_labels: []              # The labels that are lesions, by id or name. They weigh more in training.
label_bits: 8               # Number of bits of a label's id, so that 8 allows ids up to 255.
text_column: null           # The column of the data list with a sentence to steer by.
covariates: []              # Columns with a number or a category to steer by.
categorical: []             # Covariates whose numbers are only names, such as site ids.

# === Further settings: training
# What diffusion works on: learned, voxels, or a pretrained autoencoder's name or folder; null is the model's own, or learned.
latent_space: null
time_budget: null           # Minutes for the whole run, which then decide its size and steps.
batch_size: null            # Batch size of every stage, on each rank; null is the recipe's.
learning_rate: null         # Peak learning rate of every stage; null is the recipe's.
accumulation_steps: 1       # Number of batches in each optimiser step.
keep_best: false            # Store the weights that validated best, not the last.
patience: null              # Stop a stage after this many validations without a better score.
num_previews: 2             # Number of cases in each preview picture.
conditions: null            # What a new U-Net is told, of spacing, modality, region, position and bearings.

# === Further settings: generation
num_steps: null             # Number of sampling steps; null is the model's.
solver: null                # The solver: euler, multistep or tapered.

# === Further settings: your own additions
train_handlers: []          # Your own handlers for every trainer.
mask_model_handlers: []     # Your own handlers for the mask_model trainer.
mask_model_loss_terms: {}   # Your own loss terms for the mask_model trainer, by name.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.data.training.loaders import validation_loader

imports: []   # your own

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
  conditions: []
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

# === The inferer, and the way between images and latents
inferer:
  _target_: monai_gen.inferers.Sampler
  num_steps: $@num_steps or @model.manifest.sampling.num_steps
  solver: $@solver or @model.manifest.sampling.solver

# === The mask_model stage
# The masks' code, and what is usual in their sizes, covariates, grids, pieces and neighbours.
mask_survey:
  _target_: monai_gen.data.training.label_data.MaskSurvey
  data: "@dataset"
  cache: $Path(@output_dir, 'cache/masks')
  size_labels: "@size_labels"
  side: $@recipe.mask_model_size
  levels: $len(@recipe.mask_model_channels)

mask_model_patches: {_target_: monai_gen.data.training.label_data.CodedMasks, survey: "@mask_survey", cases: $@mask_survey.train, seed: "@seed"}
mask_model_validation_patches: {_target_: monai_gen.data.training.label_data.CodedMasks, survey: "@mask_survey", cases: $@mask_survey.validation}

# It reads the noisy code, each voxel's position, and a case's sizes and covariates as its context.
mask_unet_network:
  _target_: monai_gen.networks.lean.unet.LeanUNet
  _mode_: callable
  spatial_dims: $len(@mask_survey.code.size)
  in_channels: $@mask_survey.code.channels + len(@mask_survey.code.size)
  out_channels: $@mask_survey.code.channels
  channels: $@recipe.mask_model_channels
  num_res_blocks: 1
  level_strides: $@mask_survey.code.strides(len(@recipe.mask_model_channels))
  with_conditioning: true
  cross_attention_dim: $@mask_survey.context_width

# A mask's shape is settled at high noise, and more so in a larger code.
mask_model_scheduler:
  _target_: monai.networks.schedulers.RFlowScheduler
  use_discrete_timesteps: false
  use_timestep_transform: true
  base_img_size_numel: 256

mask_model_denoiser: $@model.start_mask_model(@mask_unet_network, @mask_model_scheduler)
mask_model_inferer: {_target_: monai_gen.inferers.Sampler, num_steps: 12}

mask_model_loader:
  _target_: monai_gen.data.TrainingLoader
  dataset: "@mask_model_patches"
  batch_size: $@batch_size or @recipe.mask_model_batch_size
  accumulation_steps: "@accumulation_steps"
  num_workers: $@recipe.num_workers
  seed: "@seed"

mask_model_length: $@max_steps or @recipe.mask_model_steps

mask_model_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@recipe.optimizer, @mask_model_denoiser.parameters(), @learning_rate or @recipe.mask_model_learning_rate)
  schedule: $monai_gen.engines.WarmupDecay(@mask_model_length, @recipe.warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: $@recipe.max_grad_norm
  ema_decay: $@recipe.ema_decay

mask_model_evaluator:
  _target_: monai_gen.engines.DiffusionEvaluator
  denoiser: "@mask_model_denoiser"
  val_data_loader: $validation_loader(@mask_model_validation_patches, max_cases=@recipe.max_validation_cases)
  weights: "@mask_model_optimizer"
  device: "@device"
  precision: "@precision"
  seed: "@seed"

mask_model_preview:
  _target_: monai_gen.handlers.preview.SamplePreview
  folder: $Path(@output_dir, 'previews/mask_model')
  datasets: ["@mask_model_validation_patches", "@mask_model_patches"]
  inferer: "@mask_model_inferer"
  codec: $monai_gen.networks.Codec()
  interval: $@recipe.preview_interval
  count: "@num_previews"

mask_model_best:
  _target_: monai_gen.handlers.BestWeights
  _disabled_: $@mask_model_evaluator is None or not (@keep_best or @patience or @recipe.keep_best_generator and len(@mask_model_validation_patches))
  keep: $@keep_best or @recipe.keep_best_generator
  patience: "@patience"
  earliest: $0 if @keep_best or @patience else 0.3   # well after the early U-Net, which sampling steers away from

mask_model_checkpointer:
  _target_: monai_gen.handlers.Checkpointer
  folder: $Path(@output_dir, 'checkpoints/mask_model')
  every_steps: $@recipe.checkpoint_interval
  every_seconds: $@recipe.checkpoint_seconds
  keep: $@recipe.keep_checkpoints

mask_model_export:
  _target_: monai_gen.handlers.ModelExport
  save: $@model.save_mask_model
  network: "@mask_model_denoiser"
  data: "@mask_survey"
  num_steps: $@mask_model_inferer.num_steps

mask_model_trainer:
  _target_: monai_gen.engines.DiffusionTrainer
  denoiser: "@mask_model_denoiser"
  train_data_loader: "@mask_model_loader"
  optimizer: "@mask_model_optimizer"
  loss_terms: "@mask_model_loss_terms"
  max_steps: "@mask_model_length"
  device: "@device"
  precision: "@precision"
  compile: "@compile"
  seed: "@seed"
  train_handlers:
    - $monai_gen.handlers.ProgressBar('mask_model')
    - $@mask_model_evaluator and monai_gen.handlers.Validation(@mask_model_evaluator, interval=@recipe.validation_interval)
    - $monai_gen.handlers.TensorBoardCurves(Path(@output_dir, 'logs/mask_model'))
    - ["@mask_model_best", "@mask_model_preview", "@train_handlers", "@mask_model_handlers"]
    - ["@mask_model_checkpointer", "@mask_model_export"]

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@data"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
train: {trainer: {_target_: monai_gen.runner.Pipeline, max_epochs: null}, dataset: "@dataset", inferer: "@inferer"}
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
