# The time, memory and disk that pipeline.yaml will take with the same settings.
# It keeps nothing that it trains. It is pipeline.yaml with another last line.

# === Usual settings
data: null                  # A folder of scans or a data list; null is the built-in phantoms.
output_dir: output          # The folder that the results go to.
# The recipe's size: tiny, small, medium, maisi, or auto, which follows time_budget and is tiny without.
preset: auto
modality: null              # The modality, such as ct or mri_t1; null is the data's or the model's.
base_model: null            # A model folder to start from.
time_budget: null           # Minutes for the whole run, which then decide its size and steps.
max_steps: null             # Number of steps of every stage; null is the recipe's.
roi_labels: []              # The labels that are lesions, by id or name. They weigh more in training.
gpu_memory_gb: null         # Count the memory for a GPU of this size, in place of timing this machine.
gpu_precision: bf16         # The precision of the GPU whose memory is counted.

# === Further settings: the run
stages: [autoencoder, encode, diffusion, controlnet, generate, evaluate]  # The stages to run.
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
backbone: auto              # The denoiser: lean, unet, dit, or a registered class; auto is the recipe's.
pretrained_backbone: null   # A diffusers DiT's name or folder, from which the backbone dit starts.
mask_input: auto            # How masks are read: concat, controlnet or unused; auto is the recipe's.
batch_size: null            # Batch size of every stage, on each rank; null is the recipe's.
learning_rate: null         # Peak learning rate of every stage; null is the recipe's.
accumulation_steps: 1       # Number of batches in each optimiser step.
activation_checkpointing: false  # Train in less memory and more time.
keep_best: false            # Store the weights that validated best, not the last.
patience: null              # Stop a stage after this many validations without a better score.
num_previews: 2             # Number of cases in each preview picture.
conditions: null            # What a new U-Net is told, of spacing, modality, region, position and bearings.
lora_rank: 0                # Above 0, adapt a trained denoiser with LoRA of this rank.
contrastive_weight: 0       # Weight of MAISI's region-contrastive term, for which MAISI uses 0.01.
perceptual_network: null    # A Hugging Face ResNet, which gives the autoencoder a perceptual term.
encoder_freeze_step: null   # The step from which only the autoencoder's decoder trains.
input_key: image            # The entry of a patch that the autoencoder encodes.
target_key: null            # The entry of a patch that the autoencoder reconstructs; null is its input.

# === Further settings: other kinds of model
size_labels: []             # The labels whose sizes a mask model can be asked for; empty is all.

# === Further settings: generation
masks: $None if @generate_masks or @mask_library else @held_out_cases   # The masks; by default, the held-out cases'.
mask_split: null            # Whose masks to use: held_out, training or all.
mask_library: null          # A folder or list of masks to choose from by anatomy and region.
generate_masks: false       # Draw new masks from the model's mask model.
num_samples: 1              # Number of samples for each mask or scan, or else in all.
output_format: nifti        # With dicom, each sample is also a series and a SEG. A cohort can also be nnunet.
output_size: null           # The size in voxels, in RAS order, where no mask file gives it.
spacing: null               # The spacing in mm, where no mask file gives it.
num_steps: null             # Number of sampling steps; null is the model's.
solver: null                # The solver: euler, multistep or tapered.
mask_guidance: null         # How strongly a sample follows its mask; null is the model's, and 1 is off.
early_guidance: null        # How strongly sampling steers away from the early U-Net.
modality_guidance: null     # How strongly a sample follows its modality.
text: null                  # A sentence to steer by; null is each case's own.
text_guidance: null         # How strongly a sample follows its sentence.
covariate_values: {}        # Values to steer by, such as {age: [40, 60]}, or a table of wanted rows.
covariate_guidance: null    # How strongly a sample follows its covariates.
body_region: []             # The regions that a mask must cover, of head, chest, abdomen and lower.
anatomy: []                 # The labels that a mask must show, by id or name.
anatomy_sizes: {}           # Organ sizes from 0 to 1 for the mask model, such as {liver: 0.6}.
demographics: {}            # Age, sex, weight or bmi for MAISI's version 2 mask model.
lesion_scale: null          # Resize each lesion of a mask within this range, such as 0.8,1.25.
lesion_shift_mm: 0          # Move each lesion of a mask by up to this distance.
outline_from_scans: false   # Give each sample the skin of the real CT that its mask belongs to.
save_labels: null           # The labels to keep in the saved masks; null is all.
quality_check: null         # What to do with implausible HU: reject, warn or skip.
max_attempts: 3             # Number of draws of noise before a sample is rejected.
withhold_copies: true       # Write no sample that is a copy of a training scan.

# === Further settings: the report
measures: [intensity, spectrum, variety, masks, copies, autoencoder]  # The measures that the report has.
extractor: facebook/dinov2-small  # The Hugging Face image model behind the feature distances.
segmenter: null             # Your own segmenter for the report; null trains one.
segmenter_steps: $@recipe.segmenter_steps  # Number of optimiser steps of each segmenter.

# === Further settings: your own additions
train_handlers: []          # Your own handlers for every trainer.
generate_handlers: []       # Your own handlers for generation.
unet_conditioners: []       # Your own conditioners for the U-Net.
control_conditioners: []    # Your own conditioners that only the ControlNet reads.
autoencoder_handlers: []    # Your own handlers for the autoencoder trainer.
autoencoder_loss_terms: {}  # Your own loss terms for the autoencoder trainer, by name.
diffusion_handlers: []      # Your own handlers for the diffusion trainer.
diffusion_loss_terms: {}    # Your own loss terms for the diffusion trainer, by name.
controlnet_handlers: []     # Your own handlers for the controlnet trainer.
controlnet_loss_terms: {}   # Your own loss terms for the controlnet trainer, by name.
mask_model_handlers: []     # Your own handlers for the mask_model trainer.
mask_model_loss_terms: {}   # Your own loss terms for the mask_model trainer, by name.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.data.training.cache import ScanCache
  - $from monai_gen.data.training.loaders import validation_loader
  - $from monai_gen.generation.planning import needs_controlnet
  - $from monai_gen.generation.provenance import cases_of_run
  - $from monai_gen.losses.perceptual import SliceFeatureLoss
  - $from monai_gen.networks.conditioners.fields import TextEncoder
  - $from monai_gen.networks.conditioners.fields import conditioners_for_fields
  - $from monai_gen.networks.conditioners.place import PositionConditioner
  - $from monai_gen.networks.conditioners.place import conditioners_for_stacks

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
  lora_rank: "@lora_rank"
  backbone: "@backbone"
  mask_input: "@mask_input"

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
field_conditioners: $conditioners_for_fields(@dataset, @sentence_encoder)
connections: {device: "@device", text_encoder: "@sentence_encoder", large_encoder: "@encoder"}
patch_extras: []   # each adds to a patch what a conditioner reads
image_loss: null   # a loss through the frozen decoder; see overlays/image_loss.yaml

# === The diffusion stage
# The scheduler sets what the U-Net predicts: velocity, noise or the clean latent. overlays/ has DDPM and MAISI's flow.
scheduler:
  _target_: monai.networks.schedulers.RFlowScheduler
  use_discrete_timesteps: false
  sample_method: $@recipe.flow_sample_method
  scale: 1.2
  use_timestep_transform: $@recipe.flow_base_voxels is not None
  base_img_size_numel: $@recipe.flow_base_voxels

# Any backbone gets those of these arguments that its constructor names, and num_channels also as `channels`.
unet_network:
  _target_: $monai_gen.networks.backbones.backbone_class(@recipe.backbone)
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@model.latent_channels()
  out_channels: $@model.latent_channels()
  num_channels: $@recipe.unet_channels
  num_res_blocks: $@recipe.unet_res_blocks
  level_strides: $@recipe.unet_strides
  norm_num_groups: $@recipe.unet_norm_groups
  attention_levels: $[depth <= @recipe.unet_attention_levels for depth in range(len(@recipe.unet_channels), 0, -1)]
  num_head_channels: $min(32, @recipe.unet_channels[-1])
  resblock_updown: $@recipe.resblock_updown
  include_fc: true
  num_class_embeds: $128 if 'modality' in @recipe.conditions else None
  include_spacing_input: $'spacing' in @recipe.conditions
  include_top_region_index_input: $'region' in @recipe.conditions
  include_bottom_region_index_input: $'region' in @recipe.conditions

# The U-Net gets input channels or cross-attention for each of these conditioners.
position_conditioners: $[PositionConditioner(@dataset.spatial_dims)] * ('position' in @recipe.conditions)
stack_conditioners: $conditioners_for_stacks(@dataset)
volume_conditioners: []   # such as another scan; the other bundles declare some
# The mask as input channels, unless a ControlNet is to read it.
concatenated_mask: $@model.start_concatenated_mask(@unet_network, @dataset, @recipe.mask_input, body_label=@added_body_label, lesions=@roi_ids, conditions=@recipe.conditions, beside=[*@volume_conditioners, *@unet_conditioners])
augmentation_code: $@model.start_augmentation_code(@unet_network, bool(@latent_cache.copies))
extra_conditioners: $[*@augmentation_code, *@position_conditioners, *@stack_conditioners, *@concatenated_mask, *@volume_conditioners, *@field_conditioners, *@unet_conditioners]
default_guidance: {}   # the scales to store in the model, by conditioner

unet: $@model.start_unet(@unet_network, @extra_conditioners, lora_rank=@lora_rank, pretrained=@pretrained_backbone)
# A backbone that does not accept one of these is refused. It does without the recipe's other conditions.
required_conditions: $@conditions or ['modality'] * ('modality' in @recipe.conditions and len(@dataset.modalities) > 1)

diffusion_denoiser:
  _target_: monai_gen.networks.Denoiser
  unet: "@unet"
  scheduler: $@model.start_process(@scheduler)
  conditioners: $@model.start_conditioners(@unet, @recipe.condition_scale, @extra_conditioners, wanted=@recipe.conditions, required=@required_conditions, **@connections)
  activation_checkpointing: "@activation_checkpointing"
  unet_reads_augmentation: $bool(@latent_cache.copies)

diffusion_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.train
  patch_size: $@recipe.latent_patch_size
  stride: $@diffusion_denoiser.stride
  labelled: $'mask' in @diffusion_denoiser.conditioners
  extras: "@patch_extras"
  reader: "@diffusion_denoiser"
  augmented_share: 0.75
  small_size: $@recipe.small_patch_size
  small_share: 0.9
  few_shapes: "@compile"
  max_repeats: 10   # of a case in an epoch, if its class of a covariate is rare
  seed: "@seed"
  labelled_repeats: 3   # where only some cases have labels
  body_dropout: 0.75   # the share of masks that are shown without an added body label
  with_unlabelled: $bool(@dropout['mask']) and not @volume_conditioners   # as if their masks were dropped

diffusion_validation_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.validation
  patch_size: $@recipe.latent_patch_size
  stride: $@diffusion_denoiser.stride
  labelled: $'mask' in @diffusion_denoiser.conditioners
  extras: "@patch_extras"
  reader: "@diffusion_denoiser"
  seed: "@seed"
  body_dropout: 0
  with_unlabelled: $bool(@dropout['mask']) and not @volume_conditioners

diffusion_loader:
  _target_: monai_gen.data.TrainingLoader
  dataset: "@diffusion_patches"
  batch_size: $@batch_size or @recipe.diffusion_batch_size
  accumulation_steps: "@accumulation_steps"
  num_workers: $@recipe.num_workers
  seed: "@seed"

diffusion_length: $@max_steps or @recipe.diffusion_steps

diffusion_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@recipe.optimizer, @diffusion_denoiser.parameters(), @learning_rate or @recipe.diffusion_learning_rate, @recipe.diffusion_weight_decay)
  schedule: $monai_gen.engines.WarmupDecay(@diffusion_length, @recipe.warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: $@recipe.max_grad_norm
  ema_decay: $@recipe.ema_decay

diffusion_evaluator:
  _target_: monai_gen.engines.DiffusionEvaluator
  denoiser: "@diffusion_denoiser"
  codec: $@model.latent_scaling()
  loss_function: $@recipe.diffusion_loss
  val_data_loader: $validation_loader(@diffusion_validation_patches, max_cases=@recipe.max_validation_cases)
  weights: "@diffusion_optimizer"
  device: "@device"
  precision: "@precision"
  seed: "@seed"

diffusion_preview:
  _target_: monai_gen.handlers.preview.SamplePreview
  folder: $Path(@output_dir, 'previews/diffusion')
  datasets: ["@diffusion_validation_patches", "@diffusion_patches"]
  inferer: "@inferer"
  codec: "@codec"
  interval: $@recipe.preview_interval
  count: "@num_previews"

diffusion_best:
  _target_: monai_gen.handlers.BestWeights
  _disabled_: $@diffusion_evaluator is None or not (@keep_best or @patience or @recipe.keep_best_generator and len(@diffusion_validation_patches))
  keep: $@keep_best or @recipe.keep_best_generator
  patience: "@patience"
  earliest: $0 if @keep_best or @patience else 0.3   # well after the early U-Net, which sampling steers away from

diffusion_checkpointer:
  _target_: monai_gen.handlers.Checkpointer
  folder: $Path(@output_dir, 'checkpoints/diffusion')
  every_steps: $@recipe.checkpoint_interval
  every_seconds: $@recipe.checkpoint_seconds
  keep: $@recipe.keep_checkpoints

# Keeps the U-Net as it was early in training. Sampling then steers away from that one's mistakes.
diffusion_snapshot:
  _target_: monai_gen.handlers.early.EarlyWeights
  _disabled_: $not @recipe.early_share
  share: $@recipe.early_share
  guidance: $@recipe.default_early_guidance

diffusion_export:
  _target_: monai_gen.handlers.ModelExport
  save: $@model.save_unet
  network: "@diffusion_denoiser"
  data: "@dataset"
  guidance: "@default_guidance"
  early: "@diffusion_snapshot"
  num_steps: $@recipe.num_steps_for(@scheduler)
  mask_guidance: $@recipe.default_mask_guidance if @concatenated_mask and @dropout['mask'] else None
  body_label: "@added_body_label"

diffusion_trainer:
  _target_: monai_gen.engines.DiffusionTrainer
  denoiser: "@diffusion_denoiser"
  codec: $@model.latent_scaling()
  loss_function: $@recipe.diffusion_loss
  roi:   # The loss weighs lesions more, or all labels if there are no roi_labels.
    _target_: monai_gen.losses.RoiWeights
    labels: $@roi_ids or [label for label in @dataset.labels if label and @recipe.label_weight != 1]
    weight: $10 if @roi_ids else @recipe.label_weight
  image_loss: "@image_loss"
  dropout: "@dropout"
  time_shift: $@recipe.diffusion_time_shift
  train_data_loader: "@diffusion_loader"
  optimizer: "@diffusion_optimizer"
  loss_terms: "@diffusion_loss_terms"
  max_steps: "@diffusion_length"
  device: "@device"
  precision: "@precision"
  compile: "@compile"
  seed: "@seed"
  train_handlers:
    - $monai_gen.handlers.ProgressBar('diffusion')
    - $@diffusion_evaluator and monai_gen.handlers.Validation(@diffusion_evaluator, interval=@recipe.validation_interval)
    - $monai_gen.handlers.TensorBoardCurves(Path(@output_dir, 'logs/diffusion'))
    - ["@diffusion_best", "@diffusion_snapshot", "@diffusion_preview", "@train_handlers", "@diffusion_handlers"]
    - ["@diffusion_checkpointer", "@diffusion_export"]

# === The ControlNet stage
# The U-Net's noise process. Another scheduler may draw noise levels in another way, but must have the same target.
controlnet_scheduler: $@model.process()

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
  scheduler: $@model.controlnet_process(@controlnet_scheduler)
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

# === The generate stage
held_out_cases: $cases_of_run(@dataset, @mask_split or 'held_out', limit=@recipe.max_masks)

# One request for each sample, with its mask or scan, its text and its covariates.
requests:
  _target_: monai_gen.generation.plan_samples
  model: "@model"
  num_samples: "@num_samples"
  masks: "@masks"
  mask_split: "@mask_split"
  data: "@data"
  layout: {image_pattern: "@image_pattern", label_pattern: "@label_pattern", aliases: "@aliases"}
  mask_library: "@mask_library"
  generate_masks: "@generate_masks"
  output_size: "@output_size"
  spacing: "@spacing"
  body_region: "@body_region"
  anatomy: "@anatomy"
  anatomy_sizes: "@anatomy_sizes"
  demographics: "@demographics"
  lesion_scale: "@lesion_scale"
  lesion_shift_mm: "@lesion_shift_mm"
  outline_from_scans: "@outline_from_scans"
  text: "@text"
  covariate_values: "@covariate_values"
  modality: "@modality"
  decoder: "@decoder"
  device: "@device"
  seed: "@seed"

use_controlnet: $needs_controlnet(@requests)
sampling_denoiser: $@model.denoiser(@device, control=@use_controlnet, codec=@codec, text_encoder=@sentence_encoder)

# The scale of guidance for each condition. Null is the model's own.
guidance:
  mask: "@mask_guidance"
  early: "@early_guidance"
  modality: "@modality_guidance"
  text: "@text_guidance"
  covariate: "@covariate_guidance"
  scan: null

synthesizer:
  _target_: monai_gen.generation.Synthesizer
  denoiser: "@sampling_denoiser"
  codec: "@codec"
  inferer: "@inferer"
  intensity: $@model.manifest.intensity
  guidance: $@model.manifest.sampling.guidance_for(@sampling_denoiser.conditioners, @guidance)
  body_label: $@model.manifest.labels.body
  clears_air: $@model.manifest.labels.clears_air
  precision: "@precision"
  cast: true

# The scans that a sample must not be a copy of, and that the report compares it with.
real_scans:
  _target_: monai_gen.evaluation.real_scans.RealScans
  data: "@dataset"
  model: "@model"
  modality: "@modality"
  cache: $Path(@output_dir, 'cache/report')

copy_guard: {_target_: monai_gen.evaluation.copying.CopyGuard, _disabled_: $not @withhold_copies, real: "@real_scans", false_alarms: 0.05}
samples_dir: $Path(@output_dir, 'samples')
sample_folder: {_target_: monai_gen.generation.sample_folder.SampleFolder, path: "@samples_dir", output_format: "@output_format"}

sample_generator:
  _target_: monai_gen.engines.SampleGenerator
  requests: "@requests"
  modality: $@model.known_modality(@modality)
  synthesizer: "@synthesizer"
  manifest: $@model.manifest
  folder: "@sample_folder"
  seed: "@seed"
  quality_check: "@quality_check"
  max_attempts: "@max_attempts"
  save_labels: "@save_labels"
  replace_changed: "@accept_changes"
  copy_guard: "@copy_guard"
  handlers: [$monai_gen.handlers.ProgressBar('generate'), "@generate_handlers"]

# === The evaluate stage: the report
study:
  _target_: monai_gen.evaluation.Study
  real: "@real_scans"
  samples: "@samples_dir"
  max_scans: 200   # of each set; the search for copies and the segmenters take all
  seed: "@seed"
  strict: false

segmenter_network:
  _target_: monai_gen.segmentation.coarse_unet.CoarseUNet
  _mode_: callable
  channels: [24, 32, 64]

segmenter_augmentation:
  _target_: monai.transforms.Compose
  transforms:
    - _target_: monai.transforms.RandAffined
      keys: [image, label]
      mode: [bilinear, nearest]
      prob: 0.25
      rotate_range: [0.2, 0.2, 0.2]
      scale_range: [0.12, 0.12, 0.12]
      padding_mode: border
    - {_target_: monai.transforms.RandAdjustContrastd, keys: image, gamma: [0.75, 1.35], prob: 0.3}
    - {_target_: monai.transforms.RandScaleIntensityd, keys: image, factors: 0.1, prob: 0.3}
    - {_target_: monai.transforms.RandGaussianNoised, keys: image, std: 0.03, prob: 0.2}

segmenter_recipe:
  _target_: monai_gen.evaluation.segmenter.SegmenterRecipe
  network: "@segmenter_network"
  folder: $Path(@output_dir, 'cache/segmenters')
  steps: $@max_steps or @segmenter_steps
  learning_rate: 0.02
  patch_size: $@recipe.segmenter_patch_size
  transform: "@segmenter_augmentation"
  device: "@device"
  precision: "@precision"
  seed: "@seed"

all_measures:
  features:
    _target_: monai_gen.evaluation.realism.FeatureDistances
    extractor: "@extractor"
    encoder: "@encoder"
    decoder: "@decoder"
    device: "@device"
    precision: "@precision"
  intensity: {_target_: monai_gen.evaluation.realism.LabelIntensities}
  spectrum: {_target_: monai_gen.evaluation.realism.PowerSpectrum}
  variety: {_target_: monai_gen.evaluation.variety.Variety}
  masks: {_target_: monai_gen.evaluation.segmentation.MaskAgreement, recipe: "@segmenter_recipe", segmenter: "@segmenter"}
  copies: {_target_: monai_gen.evaluation.copying.Copies, false_alarms: 0.05}
  usefulness: {_target_: monai_gen.evaluation.segmentation.Usefulness, recipe: "@segmenter_recipe"}
  autoencoder: {_target_: monai_gen.evaluation.reconstruction.ReconstructionFidelity, encoder: "@encoder", decoder: "@decoder", device: "@device"}

report:
  _target_: monai_gen.evaluation.report.Report
  study: "@study"
  measures: "@all_measures"
  chosen: "@measures"
  output_dir: "@output_dir"
  handlers: []

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@data"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
train: {trainer: {_target_: monai_gen.runner.Pipeline, max_epochs: null}, dataset: "@dataset", inferer: "@inferer"}
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.plan_run()]
