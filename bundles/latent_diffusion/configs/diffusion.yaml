# Trains a diffusion U-Net on the latents of the autoencoder in OUTPUT_DIR/model. It first encodes what is missing.

# === Usual settings
data: null                  # A folder of scans or a data list; null is the built-in phantoms.
output_dir: output          # The folder that the results go to.
# The recipe's size: tiny, small, medium, maisi, or auto, which follows time_budget and is tiny without.
preset: auto
base_model: null            # A model folder to start from.
max_steps: null             # Number of steps of every stage; null is the recipe's.

# === Further settings: the run
stages: [diffusion]         # The stages to run.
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
roi_labels: []              # The labels that are lesions, by id or name. They weigh more in training.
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
time_budget: null           # Minutes for the whole run, which then decide its size and steps.
batch_size: null            # Batch size of every stage, on each rank; null is the recipe's.
learning_rate: null         # Peak learning rate of every stage; null is the recipe's.
accumulation_steps: 1       # Number of batches in each optimiser step.
activation_checkpointing: false  # Train in less memory and more time.
keep_best: false            # Store the weights that validated best, not the last.
patience: null              # Stop a stage after this many validations without a better score.
num_previews: 2             # Number of cases in each preview picture.
conditions: null            # What a new U-Net is told, of spacing, modality, region, position and bearings.
lora_rank: 0                # Above 0, adapt a trained denoiser with LoRA of this rank.

# === Further settings: generation
num_steps: null             # Number of sampling steps; null is the model's.
solver: null                # The solver: euler, multistep or tapered.

# === Further settings: your own additions
train_handlers: []          # Your own handlers for every trainer.
unet_conditioners: []       # Your own conditioners for the U-Net.
diffusion_handlers: []      # Your own handlers for the diffusion trainer.
diffusion_loss_terms: {}    # Your own loss terms for the diffusion trainer, by name.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.data.training.loaders import validation_loader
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

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@data"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
train: {trainer: {_target_: monai_gen.runner.Pipeline, max_epochs: null}, dataset: "@dataset", inferer: "@inferer"}
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
