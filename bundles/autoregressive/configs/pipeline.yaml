# Trains a VQ autoencoder and a transformer over its tokens. Then it samples, and maps held-out scans' likelihood.

# === Usual settings
data: null                  # A folder of scans or a data list; null is the built-in phantoms.
output_dir: output          # The folder that the results go to.
# The recipe's size: tiny, small, medium, maisi, or auto, which follows time_budget and is tiny without.
preset: auto
max_steps: null             # Number of steps of every stage; null is the recipe's.
num_samples: 4              # Number of samples for each mask or scan, or else in all.

# === Further settings: the run
stages: [autoencoder, encode, transformer, generate, likelihood]  # The stages to run.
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
num_phantoms: 240           # Number of built-in phantoms, which are used when there is no data.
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
base_model: null            # A model folder to start from.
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
masks: null                 # The masks to generate from: a label file, a folder or a data list.
mask_split: null            # Whose masks to use: held_out, training or all.
mask_library: null          # A folder or list of masks to choose from by anatomy and region.
generate_masks: false       # Draw new masks from the model's mask model.
output_format: nifti        # With dicom, each sample is also a series and a SEG. A cohort can also be nnunet.
output_size: null           # The size in voxels, in RAS order, where no mask file gives it.
spacing: null               # The spacing in mm, where no mask file gives it.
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
temperature: 1              # Below 1, a token model's samples are more typical and less varied.
top_k: null                 # Let a token model draw only among this many likeliest codes.

# === Further settings: your own additions
train_handlers: []          # Your own handlers for every trainer.
generate_handlers: []       # Your own handlers for generation.
autoencoder_handlers: []    # Your own handlers for the autoencoder trainer.
autoencoder_loss_terms: {}  # Your own loss terms for the autoencoder trainer, by name.
transformer_handlers: []    # Your own handlers for the transformer trainer.
transformer_loss_terms: {}  # Your own loss terms for the transformer trainer, by name.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.data.training.cache import ScanCache
  - $from monai_gen.data.training.loaders import validation_loader
  - $from monai_gen.losses.perceptual import SliceFeatureLoss
  - $from monai_gen.networks.conditioners.fields import TextEncoder
  - $from monai_gen.networks.conditioners.fields import conditioners_for_fields

imports: []   # your own

# === Data
# OUTPUT_DIR/model, which each stage adds to. It starts as a copy of base_model.
model:
  _target_: monai_gen.weights.families.model_in_training.ModelInTraining
  output_dir: "@output_dir"
  base_model: "@base_model"
  latent_space: null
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
  family: autoregressive

# === The inferer, and the way between images and latents
inferer: {_target_: monai_gen.inferers.token_sampler.TokenSampler, temperature: "@temperature", top_k: "@top_k"}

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
  _target_: monai.networks.nets.VQVAE
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@dataset.num_channels
  out_channels: $@dataset.num_channels
  channels: $@recipe.autoencoder_channels[1:]
  num_res_channels: $@recipe.autoencoder_channels[1:]
  num_res_layers: $@recipe.autoencoder_res_blocks
  downsample_parameters: [2, 4, 1, 1]
  upsample_parameters: [2, 4, 1, 1, 0]
  num_embeddings: 128
  embedding_dim: $@recipe.latent_channels
  decay: 0.95
  act: swish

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
latent_augmentation: null

added_body_label: null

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
field_conditioners: $conditioners_for_fields(@dataset, @sentence_encoder)
connections: {device: "@device", text_encoder: "@sentence_encoder", large_encoder: "@encoder"}

# === The transformer stage
# Its tokens, positions and cross-attention follow from the autoencoder and the data.
transformer_network:
  _target_: monai.networks.nets.DecoderOnlyTransformer
  _mode_: callable
  attn_layers_dim: $@recipe.transformer_width
  attn_layers_depth: $@recipe.transformer_depth
  attn_layers_heads: $@recipe.transformer_heads

transformer_weights: null   # a file with a state dictionary to start from
token_model: $@model.start_token_model(@transformer_network, @dataset, @field_conditioners, weights=@transformer_weights, **@connections)

transformer_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.train
  patch_size: null
  stride: 1
  reader: "@token_model"
  max_repeats: 10   # of a case in an epoch, if its class of a covariate is rare
  seed: "@seed"

transformer_validation_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.validation
  patch_size: null
  stride: 1
  reader: "@token_model"
  seed: "@seed"

transformer_loader:
  _target_: monai_gen.data.TrainingLoader
  dataset: "@transformer_patches"
  batch_size: $@batch_size or @recipe.transformer_batch_size
  accumulation_steps: "@accumulation_steps"
  num_workers: $@recipe.num_workers
  seed: "@seed"

transformer_length: $@max_steps or @recipe.transformer_steps

transformer_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@recipe.optimizer, @token_model.parameters(), @learning_rate or @recipe.transformer_learning_rate)
  schedule: $monai_gen.engines.WarmupDecay(@transformer_length, @recipe.warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: $@recipe.max_grad_norm
  ema_decay: $@recipe.ema_decay

transformer_evaluator:
  _target_: monai_gen.engines.tokens.TokenEvaluator
  token_model: "@token_model"
  codec: $@model.latent_scaling()
  val_data_loader: $validation_loader(@transformer_validation_patches, max_cases=@recipe.max_validation_cases)
  weights: "@transformer_optimizer"
  device: "@device"
  precision: "@precision"

transformer_preview:
  _target_: monai_gen.handlers.preview.SamplePreview
  folder: $Path(@output_dir, 'previews/transformer')
  datasets: ["@transformer_validation_patches", "@transformer_patches"]
  inferer: "@inferer"
  codec: "@codec"
  interval: $@recipe.preview_interval
  count: "@num_previews"

transformer_best:
  _target_: monai_gen.handlers.BestWeights
  _disabled_: $@transformer_evaluator is None or not (@keep_best or @patience or @recipe.keep_best_generator and len(@transformer_validation_patches))
  keep: $@keep_best or @recipe.keep_best_generator
  patience: "@patience"
  earliest: $0 if @keep_best or @patience else 0.3   # well after the early U-Net, which sampling steers away from

transformer_checkpointer:
  _target_: monai_gen.handlers.Checkpointer
  folder: $Path(@output_dir, 'checkpoints/transformer')
  every_steps: $@recipe.checkpoint_interval
  every_seconds: $@recipe.checkpoint_seconds
  keep: $@recipe.keep_checkpoints

transformer_export: $monai_gen.handlers.ModelExport(@model.save_token_model, @token_model, @dataset)

transformer_trainer:
  _target_: monai_gen.engines.TokenTrainer
  token_model: "@token_model"
  codec: $@model.latent_scaling()
  dropout: "@dropout"
  train_data_loader: "@transformer_loader"
  optimizer: "@transformer_optimizer"
  loss_terms: "@transformer_loss_terms"
  max_steps: "@transformer_length"
  device: "@device"
  precision: "@precision"
  compile: "@compile"
  seed: "@seed"
  train_handlers:
    - $monai_gen.handlers.ProgressBar('transformer')
    - $@transformer_evaluator and monai_gen.handlers.Validation(@transformer_evaluator, interval=@recipe.validation_interval)
    - $monai_gen.handlers.TensorBoardCurves(Path(@output_dir, 'logs/transformer'))
    - ["@transformer_best", "@transformer_preview", "@train_handlers", "@transformer_handlers"]
    - ["@transformer_checkpointer", "@transformer_export"]

# === The generate stage
held_out_cases: $(@dataset.validation or @dataset.train)[:@recipe.max_masks]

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

sampling_denoiser: $@model.token_model(@device, text_encoder=@sentence_encoder)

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

# The scans that a sample must not be a copy of. Without data, they are those of the model's run, if it is at hand.
real_scans: {_target_: monai_gen.evaluation.real_scans.RealScans, data: "@dataset", model: "@model", modality: "@modality", cache: "$Path(@output_dir, 'cache/report')"}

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

# === The likelihood stage: for each scan, a map of the model's surprise
likelihood_mapper:
  _target_: monai_gen.engines.tokens.LikelihoodMapper
  cases: "@held_out_cases"
  token_model: $@model.token_model(@device, text_encoder=@sentence_encoder)
  codec: "@codec"
  intensity: $@model.manifest.intensity
  grid: $@model.manifest.grid
  folder: $Path(@output_dir, 'likelihood')
  handlers: [$monai_gen.handlers.ProgressBar('likelihood')]

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@data"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
train: {trainer: {_target_: monai_gen.runner.Pipeline, max_epochs: null}, dataset: "@dataset", inferer: "@inferer"}
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
