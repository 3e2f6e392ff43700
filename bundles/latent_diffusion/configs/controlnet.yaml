# Trains a ControlNet that makes the frozen U-Net in OUTPUT_DIR/model, or in base_model, follow a mask.
# From top to bottom: settings, data, recipe, inferer, encoding, scheduler, networks, handlers and the trainer.

# === Usual settings
data: null                  # A folder of scans or a data list; null is the built-in phantoms.
output_dir: output          # The folder that the results go to.
# The recipe's size: tiny, small, medium, maisi, or auto, which follows time_budget and is tiny without.
preset: auto
base_model: null            # A model folder to start from.
max_steps: null             # Number of steps of every stage; null is the recipe's.
roi_labels: []              # The labels that are lesions, by id or name. They weigh more in training.

# === Further settings: the run
stages: [controlnet]        # The stages to run.
seed: 0                     # The seed of the weights, the split, training noise and samples.
accept_changes: false       # Continue a run although its data or settings have changed.
device: auto                # The device, such as cuda:1; auto takes CUDA, then MPS, then the CPU.
precision: auto             # The precision: auto, fp32, bf16 or fp16.
device_memory_gb: null      # GPU memory for batches and decoding; null is 80% of what is free.
memory_limit_gb: null       # Host memory for encoding and decoding; null is half of what is free.
scratch_dir: null           # A folder for what does not fit memory; null is the temporary one.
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
label_bits: 8               # Number of bits of a label's id, so that 8 allows ids up to 255.
text_column: null           # The column of the data list with a sentence to steer by.
text_encoder: null          # The Hugging Face model that reads sentences; null is all-MiniLM-L6-v2.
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
contrastive_weight: 0       # Weight of MAISI's region-contrastive term, for which MAISI uses 0.01.

# === Further settings: generation
num_steps: null             # Number of sampling steps; null is the model's.
solver: null                # The solver: euler, multistep or tapered.

# === Further settings: your own additions
train_handlers: []          # Your own handlers for every trainer.
control_conditioners: []    # Your own conditioners that only the ControlNet reads.
controlnet_handlers: []     # Your own handlers for the controlnet trainer.
controlnet_loss_terms: {}   # Your own loss terms for the controlnet trainer, by name.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.data.training.loaders import validation_loader
  - $from monai_gen.networks.conditioners.fields import TextEncoder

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

# These two pass a volume through the autoencoder in slabs, exactly, and within the memory limits.
encoder:
  _target_: monai_gen.inferers.StreamingEncoder
  precision: "@precision"
  device_memory_gb: "@device_memory_gb"
  memory_limit_gb: "@memory_limit_gb"
  scratch_dir: "@scratch_dir"

decoder:
  _target_: monai_gen.inferers.StreamingDecoder
  precision: "@precision"
  device_memory_gb: "@device_memory_gb"
  memory_limit_gb: "@memory_limit_gb"
  scratch_dir: "@scratch_dir"

codec: $@model.codec(@device, encoder=@encoder, decoder=@decoder)
sentence_encoder: $TextEncoder(@text_encoder)

# === The encode stage: every scan into the latent cache
latent_augmentation:
  _target_: monai_gen.data.training.augmentation.AugmentedCopies
  count: $@recipe.augmented_copies
  seed: "@seed"

added_body_label: $@model.added_body_label(@dataset) if @recipe.add_body else None

latent_cache:
  _target_: monai_gen.data.training.cache.LatentCache
  folder: $Path(@output_dir, 'cache/latents')
  data: "@dataset"
  autoencoder: $@model.stored('autoencoder').identity
  factor: $@model.factor()
  augmentation: "@latent_augmentation"
  body_label: "@added_body_label"

latent_encoder:
  _target_: monai_gen.engines.encoding.LatentEncoder
  cache: "@latent_cache"
  codec: "@codec"
  save_statistics: $@model.save_latent_statistics
  handlers: [$monai_gen.handlers.ProgressBar('encode')]

# === What the networks are conditioned on
# The share of samples that lack each condition, which guidance needs.
dropout: {modality: 0.1, mask: 0.1, scan: 0.1, text: 0.1, covariate: 0.1}
roi_ids: $@dataset.ids_of(@roi_labels)
connections: {device: "@device", text_encoder: "@sentence_encoder", large_encoder: "@encoder"}
patch_extras: []   # each adds to a patch what a conditioner reads
image_loss: null   # a loss through the frozen decoder; see overlays/image_loss.yaml

# === The ControlNet stage
# The U-Net's noise process. Another scheduler may draw noise levels in another way, but must have the same target.
scheduler: $@model.process()

# `_mode_: callable` leaves the class unbuilt. Its other arguments are the U-Net's, from the model folder.
controlnet_network:
  _target_: monai.apps.generation.maisi.networks.controlnet_maisi.ControlNetMaisi
  _mode_: callable
  conditioning_embedding_in_channels: $@dataset.label_bits
  conditioning_embedding_num_channels: $@recipe.mask_embedding_channels

frozen_unet: $@model.network('unet')
mask_conditioner: $@model.start_mask_conditioner(@roi_ids)
controlnet: $@model.start_controlnet(@controlnet_network, @frozen_unet, @mask_conditioner, @control_conditioners)

controlnet_denoiser:
  _target_: monai_gen.networks.Denoiser
  unet: "@frozen_unet"
  controlnet: "@controlnet"
  scheduler: $@model.controlnet_process(@scheduler)
  conditioners: $@model.conditioners(**@connections)
  control_conditioners: $@model.start_control_conditioners(@mask_conditioner, @control_conditioners, **@connections)
  activation_checkpointing: "@activation_checkpointing"
  unet_reads_augmentation: $@model.manifest.unet_reads_augmentation

controlnet_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.train
  patch_size: $@recipe.latent_patch_size
  stride: $@controlnet_denoiser.stride
  labelled: true
  extras: "@patch_extras"
  reader: "@controlnet_denoiser"
  augmented_share: 0.75
  small_size: $@recipe.small_patch_size
  small_share: 0.9
  few_shapes: "@compile"
  max_repeats: 10   # of a case in an epoch, if its class of a covariate is rare
  seed: "@seed"
  body_dropout: 0.25   # the share of masks that are shown without an added body label

controlnet_validation_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.validation
  patch_size: $@recipe.latent_patch_size
  stride: $@controlnet_denoiser.stride
  labelled: true
  extras: "@patch_extras"
  reader: "@controlnet_denoiser"
  seed: "@seed"
  body_dropout: 0

controlnet_loader:
  _target_: monai_gen.data.TrainingLoader
  dataset: "@controlnet_patches"
  batch_size: $@batch_size or @recipe.controlnet_batch_size
  accumulation_steps: "@accumulation_steps"
  num_workers: $@recipe.num_workers
  seed: "@seed"

controlnet_length: $@max_steps or @recipe.controlnet_steps

controlnet_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@recipe.optimizer, @controlnet_denoiser.parameters(), @learning_rate or @recipe.controlnet_learning_rate)
  schedule: $monai_gen.engines.WarmupDecay(@controlnet_length, @recipe.warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: $@recipe.max_grad_norm
  ema_decay: $@recipe.ema_decay

controlnet_evaluator:
  _target_: monai_gen.engines.DiffusionEvaluator
  denoiser: "@controlnet_denoiser"
  codec: $@model.latent_scaling()
  loss_function: $@recipe.controlnet_loss
  val_data_loader: $validation_loader(@controlnet_validation_patches, max_cases=@recipe.max_validation_cases)
  weights: "@controlnet_optimizer"
  device: "@device"
  precision: "@precision"
  seed: "@seed"

controlnet_preview:
  _target_: monai_gen.handlers.preview.SamplePreview
  folder: $Path(@output_dir, 'previews/controlnet')
  datasets: ["@controlnet_validation_patches", "@controlnet_patches"]
  inferer: "@inferer"
  codec: "@codec"
  interval: $@recipe.preview_interval
  count: "@num_previews"

controlnet_best:
  _target_: monai_gen.handlers.BestWeights
  _disabled_: $@controlnet_evaluator is None or not (@keep_best or @patience or @recipe.keep_best_generator and len(@controlnet_validation_patches))
  keep: $@keep_best or @recipe.keep_best_generator
  patience: "@patience"
  earliest: $0 if @keep_best or @patience else 0.3   # well after the early U-Net, which sampling steers away from

controlnet_checkpointer:
  _target_: monai_gen.handlers.Checkpointer
  folder: $Path(@output_dir, 'checkpoints/controlnet')
  every_steps: $@recipe.checkpoint_interval
  every_seconds: $@recipe.checkpoint_seconds
  keep: $@recipe.keep_checkpoints

controlnet_export:
  _target_: monai_gen.handlers.ModelExport
  save: $@model.save_controlnet
  network: "@controlnet_denoiser"
  data: "@dataset"
  guidance: $@recipe.default_mask_guidance if @dropout['mask'] else 1
  body_label: "@added_body_label"

# The loss weighs lesions more, or all labels if there are no roi_labels.
controlnet_roi:
  _target_: monai_gen.losses.RoiWeights
  labels: $@roi_ids or [label for label in @dataset.labels if label and @recipe.label_weight != 1]
  weight: $10 if @roi_ids else @recipe.label_weight

controlnet_trainer:
  _target_: monai_gen.engines.ControlNetTrainer
  denoiser: "@controlnet_denoiser"
  codec: $@model.latent_scaling()
  loss_function: $@recipe.controlnet_loss
  roi: "@controlnet_roi"
  contrastive_weight: "@contrastive_weight"
  image_loss: "@image_loss"
  dropout: "@dropout"
  time_shift: $@recipe.controlnet_time_shift
  train_data_loader: "@controlnet_loader"
  optimizer: "@controlnet_optimizer"
  loss_terms: "@controlnet_loss_terms"
  max_steps: "@controlnet_length"
  device: "@device"
  precision: "@precision"
  compile: "@compile"
  seed: "@seed"
  train_handlers:
    - $monai_gen.handlers.ProgressBar('controlnet')
    - $@controlnet_evaluator and monai_gen.handlers.Validation(@controlnet_evaluator, interval=@recipe.validation_interval)
    - $monai_gen.handlers.TensorBoardCurves(Path(@output_dir, 'logs/controlnet'))
    - ["@controlnet_best", "@controlnet_preview", "@train_handlers", "@controlnet_handlers"]
    - ["@controlnet_checkpointer", "@controlnet_export"]

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@data"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
train: {trainer: {_target_: monai_gen.runner.Pipeline, max_epochs: null}, dataset: "@dataset", inferer: "@inferer"}
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
