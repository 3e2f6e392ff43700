# Trains a transformer that predicts each token of a VQ autoencoder's latent from those before it.

# === Usual settings
data: null                  # A folder of scans or a data list; null is the built-in phantoms.
output_dir: output          # The folder that the results go to.
# The recipe's size: tiny, small, medium, maisi, or auto, which follows time_budget and is tiny without.
preset: auto
base_model: null            # A model folder to start from.
max_steps: null             # Number of steps of every stage; null is the recipe's.

# === Further settings: the run
stages: [transformer]       # The stages to run.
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
time_budget: null           # Minutes for the whole run, which then decide its size and steps.
batch_size: null            # Batch size of every stage, on each rank; null is the recipe's.
learning_rate: null         # Peak learning rate of every stage; null is the recipe's.
accumulation_steps: 1       # Number of batches in each optimiser step.
keep_best: false            # Store the weights that validated best, not the last.
patience: null              # Stop a stage after this many validations without a better score.
num_previews: 2             # Number of cases in each preview picture.
conditions: null            # What a new U-Net is told, of spacing, modality, region, position and bearings.

# === Further settings: generation
temperature: 1              # Below 1, a token model's samples are more typical and less varied.
top_k: null                 # Let a token model draw only among this many likeliest codes.

# === Further settings: your own additions
train_handlers: []          # Your own handlers for every trainer.
transformer_handlers: []    # Your own handlers for the transformer trainer.
transformer_loss_terms: {}  # Your own loss terms for the transformer trainer, by name.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.data.training.loaders import validation_loader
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

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@data"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
train: {trainer: {_target_: monai_gen.runner.Pipeline, max_epochs: null}, dataset: "@dataset", inferer: "@inferer"}
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
