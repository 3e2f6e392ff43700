# Trains an autoencoder on random patches of the scans. It is the first stage of pipeline.yaml.

# === Usual settings
data: null                  # A folder of scans or a data list; null is the built-in phantoms.
output_dir: output          # The folder that the results go to.
# The recipe's size: tiny, small, medium, maisi, or auto, which follows time_budget and is tiny without.
preset: auto
base_model: null            # A model folder to start from.
max_steps: null             # Number of steps of every stage; null is the recipe's.

# === Further settings: the run
stages: [autoencoder]       # The stages to run.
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
activation_checkpointing: false  # Train in less memory and more time.
keep_best: false            # Store the weights that validated best, not the last.
patience: null              # Stop a stage after this many validations without a better score.
num_previews: 2             # Number of cases in each preview picture.
conditions: null            # What a new U-Net is told, of spacing, modality, region, position and bearings.
perceptual_network: null    # A Hugging Face ResNet, which gives the autoencoder a perceptual term.
encoder_freeze_step: null   # The step from which only the autoencoder's decoder trains.
input_key: image            # The entry of a patch that the autoencoder encodes.
target_key: null            # The entry of a patch that the autoencoder reconstructs; null is its input.

# === Further settings: generation
num_steps: null             # Number of sampling steps; null is the model's.
solver: null                # The solver: euler, multistep or tapered.

# === Further settings: your own additions
train_handlers: []          # Your own handlers for every trainer.
autoencoder_handlers: []    # Your own handlers for the autoencoder trainer.
autoencoder_loss_terms: {}  # Your own loss terms for the autoencoder trainer, by name.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.data.training.cache import ScanCache
  - $from monai_gen.data.training.loaders import validation_loader
  - $from monai_gen.losses.perceptual import SliceFeatureLoss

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

# === The inferer, and the way between images and latents
inferer:
  _target_: monai_gen.inferers.Sampler
  num_steps: $@num_steps or @model.manifest.sampling.num_steps
  solver: $@solver or @model.manifest.sampling.solver

# === The autoencoder stage
# `_mode_: callable` leaves a class and its arguments unbuilt, so that the model folder can record them.
autoencoder_network:
  _target_: monai.networks.nets.AutoencoderKL
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@dataset.num_channels
  out_channels: $@dataset.num_channels
  latent_channels: $@recipe.latent_channels
  channels: $@recipe.autoencoder_channels
  num_res_blocks: $@recipe.autoencoder_res_blocks
  norm_num_groups: $@recipe.autoencoder_norm_groups
  norm_eps: $@recipe.autoencoder_norm_eps
  attention_levels: $[False] * len(@recipe.autoencoder_channels)
  with_encoder_nonlocal_attn: false
  with_decoder_nonlocal_attn: false

discriminator_network:
  _target_: monai.networks.nets.PatchDiscriminator
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@dataset.num_channels
  channels: $@recipe.discriminator_channels
  num_layers_d: $@recipe.discriminator_layers
  kernel_size: 3
  norm: instance

autoencoder: $@model.start_autoencoder(@autoencoder_network, as_maisi=@recipe.maisi_autoencoder, compression=@recipe.compression)
discriminator: $monai_gen.networks.Architecture.of(@discriminator_network).build(@seed, 'discriminator')

discriminator_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer('adamw', @discriminator.parameters(), @recipe.discriminator_learning_rate)
  max_grad_norm: $@recipe.max_grad_norm

scan_cache: $ScanCache(Path(@output_dir, 'cache/scans'), @dataset)

augmentation:
  _target_: monai.transforms.Compose
  transforms:
    - {_target_: monai.transforms.RandFlipd, keys: [image, valid], spatial_axis: 0, prob: 0.5}
    - {_target_: monai.transforms.RandScaleIntensityd, keys: image, factors: 0.1, prob: 0.3}

patch_transform: null   # your own, for training and validation; it may add input_key or target_key

autoencoder_patches:
  _target_: monai_gen.data.ScanPatches
  cache: "@scan_cache"
  cases: $@dataset.train
  patch_size: $@recipe.autoencoder_patch_size
  multiple: $@autoencoder.architecture.stride
  transform: $monai.transforms.Compose([@augmentation, @patch_transform]) if @patch_transform else @augmentation
  few_shapes: "@compile"
  seed: "@seed"

# Twice the training size, which also shows how the network carries over to larger volumes.
autoencoder_validation_patches:
  _target_: monai_gen.data.ScanPatches
  cache: "@scan_cache"
  cases: $@dataset.validation
  patch_size: $@recipe.autoencoder_patch_size and [2 * size for size in @recipe.autoencoder_patch_size]
  multiple: $@autoencoder.architecture.stride
  transform: "@patch_transform"
  seed: "@seed"

autoencoder_loader:
  _target_: monai_gen.data.TrainingLoader
  dataset: "@autoencoder_patches"
  batch_size: $@batch_size or @recipe.autoencoder_batch_size
  accumulation_steps: "@accumulation_steps"
  num_workers: $@recipe.num_workers
  seed: "@seed"

autoencoder_length: $@max_steps or @recipe.autoencoder_steps

autoencoder_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@recipe.optimizer, @autoencoder.parameters(), @learning_rate or @recipe.autoencoder_learning_rate)
  schedule: $monai_gen.engines.WarmupDecay(@autoencoder_length, @recipe.warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: $@recipe.max_grad_norm
  ema_decay: $@recipe.ema_decay

autoencoder_evaluator:
  _target_: monai_gen.engines.AutoencoderEvaluator
  network: "@autoencoder"
  input_key: "@input_key"
  target_key: "@target_key"
  val_data_loader: $validation_loader(@autoencoder_validation_patches, max_cases=@recipe.max_validation_cases)
  weights: "@autoencoder_optimizer"
  device: "@device"
  precision: "@precision"

autoencoder_preview:
  _target_: monai_gen.handlers.preview.ReconstructionPreview
  folder: $Path(@output_dir, 'previews/autoencoder')
  datasets: ["@autoencoder_validation_patches", "@autoencoder_patches"]
  interval: $@recipe.preview_interval
  count: "@num_previews"

autoencoder_best:
  _target_: monai_gen.handlers.BestWeights
  _disabled_: $@autoencoder_evaluator is None or not (@keep_best or @patience)
  keep: "@keep_best"
  patience: "@patience"

autoencoder_checkpointer:
  _target_: monai_gen.handlers.Checkpointer
  folder: $Path(@output_dir, 'checkpoints/autoencoder')
  every_steps: $@recipe.checkpoint_interval
  every_seconds: $@recipe.checkpoint_seconds
  keep: $@recipe.keep_checkpoints

autoencoder_export: $monai_gen.handlers.ModelExport(@model.save_autoencoder, @autoencoder, @dataset)

autoencoder_trainer:
  _target_: monai_gen.engines.AutoencoderTrainer
  autoencoder: "@autoencoder"
  input_key: "@input_key"
  target_key: "@target_key"
  kl_weight: $@recipe.kl_weight
  spectral_weight: $@recipe.spectral_weight
  discriminator: "@discriminator"
  discriminator_optimizer: "@discriminator_optimizer"
  adversarial_weight: $@recipe.adversarial_weight
  adversarial_start: $@recipe.adversarial_start
  perceptual_loss: $@perceptual_network and SliceFeatureLoss(@perceptual_network)
  perceptual_weight: 0.1
  encoder_freeze_step: "@encoder_freeze_step"
  activation_checkpointing: "@activation_checkpointing"
  train_data_loader: "@autoencoder_loader"
  optimizer: "@autoencoder_optimizer"
  loss_terms: "@autoencoder_loss_terms"
  max_steps: "@autoencoder_length"
  device: "@device"
  precision: "@precision"
  compile: "@compile"
  seed: "@seed"
  train_handlers:
    - $monai_gen.handlers.ProgressBar('autoencoder')
    - $@autoencoder_evaluator and monai_gen.handlers.Validation(@autoencoder_evaluator, interval=@recipe.validation_interval)
    - $monai_gen.handlers.TensorBoardCurves(Path(@output_dir, 'logs/autoencoder'))
    - ["@autoencoder_best", "@autoencoder_preview", "@train_handlers", "@autoencoder_handlers"]
    - ["@autoencoder_checkpointer", "@autoencoder_export"]

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@data"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
train: {trainer: {_target_: monai_gen.runner.Pipeline, max_epochs: null}, dataset: "@dataset", inferer: "@inferer"}
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
