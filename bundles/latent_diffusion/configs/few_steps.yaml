# Distils base_model into a student that samples in a few network calls, with a light decoder. It needs no scans.

# === Usual settings
base_model: null   # The teacher: any 3D diffusion model that starts from masks or from nothing.
masks: null   # The masks that the teacher samples from, if it follows masks: a folder or a data list.
mask_split: null            # Whose masks to use: held_out, training or all.
output_dir: student         # The folder that the results go to.
# The recipe's size: tiny, small, medium, maisi, or auto, which follows time_budget and is tiny without.
preset: tiny
num_calls: 2                # Number of network calls in which the student samples.

# === Further settings: the run
stages: [student, light_decoder, compare]  # The stages to run.
seed: 0                     # The seed of the weights, the split, training noise and samples.
accept_changes: false       # Continue a run although its data or settings have changed.
device: auto                # The device, such as cuda:1; auto takes CUDA, then MPS, then the CPU.
precision: auto             # The precision: auto, fp32, bf16 or fp16.
device_memory_gb: null      # GPU memory for batches and decoding; null is 80% of what is free.
memory_limit_gb: null       # Host memory for encoding and decoding; null is half of what is free.
scratch_dir: null           # A folder for what does not fit memory; null is the temporary one.
compile: false              # Use torch.compile: in training, or in generate.yaml for sampling.

# === Further settings: data
modality: null              # The modality, such as ct or mri_t1; null is the data's or the model's.
val_fraction: 0.15          # The share of patients that is held out of training.

# === Further settings: labels and columns
roi_labels: []              # The labels that are lesions, by id or name. They weigh more in training.
text_encoder: null          # The Hugging Face model that reads sentences; null is all-MiniLM-L6-v2.

# === Further settings: training
max_steps: null             # Number of steps of every stage; null is the recipe's.
batch_size: null            # Batch size of every stage, on each rank; null is the recipe's.
learning_rate: null         # Peak learning rate of every stage; null is the recipe's.
accumulation_steps: 1       # Number of batches in each optimiser step.
activation_checkpointing: false  # Train in less memory and more time.
keep_best: false            # Store the weights that validated best, not the last.
patience: null              # Stop a stage after this many validations without a better score.
num_previews: 2             # Number of cases in each preview picture.

# === Further settings: generation
mask_library: null          # A folder or list of masks to choose from by anatomy and region.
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
lesion_scale: null          # Resize each lesion of a mask within this range, such as 0.8,1.25.
lesion_shift_mm: 0          # Move each lesion of a mask by up to this distance.
outline_from_scans: false   # Give each sample the skin of the real CT that its mask belongs to.

# === Further settings: the report
extractor: facebook/dinov2-small  # The Hugging Face image model behind the feature distances.
segmenter: null             # Your own segmenter for the report; null trains one.
segmenter_steps: $@recipe.segmenter_steps  # Number of optimiser steps of each segmenter.

# === Further settings: your own additions
train_handlers: []          # Your own handlers for every trainer.
student_handlers: []        # Your own handlers for the student trainer.
student_loss_terms: {}      # Your own loss terms for the student trainer, by name.
light_decoder_handlers: []  # Your own handlers for the light_decoder trainer.
light_decoder_loss_terms: {}  # Your own loss terms for the light_decoder trainer, by name.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.data.training.loaders import validation_loader
  - $from monai_gen.generation.teacher_requests import TeacherRequests
  - $from monai_gen.networks.conditioners.fields import TextEncoder

imports: []   # your own

# === The model and the recipe
model: {_target_: monai_gen.weights.families.student.StudentModel, output_dir: "@output_dir", base_model: "@base_model", seed: "@seed"}
dataset: null

# Sizes, steps and rates, from the preset. To fix one, add it as an argument here, or give it as a flag.
recipe: {_target_: monai_gen.runner.plan_recipe, survey: null, preset: "@preset", family: few_steps}

# === The inferer, and the way between images and latents
inferer:
  _target_: monai_gen.inferers.Sampler
  num_steps: $@num_steps or @model.base_manifest.sampling.num_steps
  solver: $@solver or @model.base_manifest.sampling.solver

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

# === The teach stage: the teacher's samples
teacher_requests:
  _target_: monai_gen.generation.teacher_requests.plan_teacher_requests
  teacher: $@model.teacher
  count: $@recipe.num_teacher_samples
  held_out: $@recipe.num_compared
  masks: "@masks"
  mask_split: "@mask_split"
  mask_library: "@mask_library"
  output_size: "@output_size"
  spacing: "@spacing"
  body_region: "@body_region"
  val_fraction: "@val_fraction"
  seed: "@seed"
  lesion_scale: "@lesion_scale"
  lesion_shift_mm: "@lesion_shift_mm"
  outline_from_scans: "@outline_from_scans"
  text: "@text"
  covariate_values: "@covariate_values"

split_requests: $TeacherRequests.of(@teacher_requests)
validation_requests: $@split_requests.held_out[:@recipe.max_validation_cases]
decoded_requests: $@split_requests.train[:@recipe.num_decoded_samples]

# The scale of guidance for each condition. Null is the model's own.
guidance:
  mask: "@mask_guidance"
  early: "@early_guidance"
  modality: "@modality_guidance"
  text: "@text_guidance"
  covariate: "@covariate_guidance"
  scan: null

baked_guidance: $@model.baked_guidance(@guidance)
student_process: $@model.student_process(@num_calls, @baked_guidance)
teacher_codec: $@model.teacher.codec(@device, encoder=@encoder, decoder=@decoder)
teacher_denoiser: $@model.teacher.denoiser(@device, text_encoder=@sentence_encoder)

trajectory_cache:
  _target_: monai_gen.generation.trajectories.TrajectoryCache
  folder: $Path(@output_dir, 'cache/teacher')
  teacher: $@model.base_manifest
  inferer: "@inferer"
  process: "@student_process"
  modality: "@modality"
  seed: "@seed"

# Run alone, teach samples for both.
students: $[name for name in @stages if name in ('student', 'light_decoder')] or ['student', 'light_decoder']

teacher_sampler:
  _target_: monai_gen.engines.teaching.TeacherSampler
  requests: $@split_requests.train * ('student' in @students) + @validation_requests
  decoded: $@decoded_requests + @validation_requests if 'light_decoder' in @students and not @model.why_no_light_decoder() else []
  recorder:
    _target_: monai_gen.generation.trajectories.TrajectoryRecorder
    taus: $@student_process.taus
    denoiser: "@teacher_denoiser"
    codec: "@teacher_codec"
    inferer: "@inferer"
    guidance: "@baked_guidance"
    precision: "@precision"
    cast: true
  manifest: $@model.base_manifest
  cache: "@trajectory_cache"
  modality: $@model.teacher.known_modality(@modality)
  seed: "@seed"
  handlers: [$monai_gen.handlers.ProgressBar('teach')]

# === The student stage
roi_ids: $@model.lesion_ids(@roi_labels)

student_trained:
  _target_: monai_gen.networks.Denoiser
  unet: $@model.start_network('unet')
  controlnet: $@model.start_network('controlnet')
  scheduler: "@student_process"
  conditioners: $@model.frozen_conditioners(control=False, device=@device, text_encoder=@sentence_encoder)
  control_conditioners: $@model.frozen_conditioners(control=True, device=@device, text_encoder=@sentence_encoder)
  activation_checkpointing: "@activation_checkpointing"
  train_unet: true

student_patch_size: null   # in latent voxels; null trains on whole samples

student_patches:
  _target_: monai_gen.generation.taught_patches.TrajectoryPatches
  cache: "@trajectory_cache"
  requests: $@split_requests.train
  patch_size: "@student_patch_size"
  few_shapes: "@compile"
  stride: $@student_trained.stride
  seed: "@seed"

student_validation_patches:
  _target_: monai_gen.generation.taught_patches.TrajectoryPatches
  cache: "@trajectory_cache"
  requests: "@validation_requests"
  patch_size: "@student_patch_size"
  stride: $@student_trained.stride
  seed: "@seed"

student_loader:
  _target_: monai_gen.data.TrainingLoader
  dataset: "@student_patches"
  batch_size: $@batch_size or 1
  accumulation_steps: "@accumulation_steps"
  num_workers: $@recipe.num_workers
  seed: "@seed"

student_length: $@max_steps or @recipe.student_steps

student_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@recipe.optimizer, @student_trained.parameters(), @learning_rate or @recipe.student_learning_rate)
  schedule: $monai_gen.engines.WarmupDecay(@student_length, @recipe.warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: $@recipe.max_grad_norm
  ema_decay: $@recipe.ema_decay

student_evaluator:
  _target_: monai_gen.engines.student.StudentEvaluator
  denoiser: "@student_trained"
  val_data_loader: $validation_loader(@student_validation_patches)
  weights: "@student_optimizer"
  device: "@device"
  precision: "@precision"

student_preview:
  _target_: monai_gen.handlers.preview.StudentPreview
  folder: $Path(@output_dir, 'previews/student')
  datasets: ["@student_validation_patches"]
  manifest: $@model.base_manifest
  codec: "@teacher_codec"
  interval: $@recipe.preview_interval
  count: "@num_previews"

student_best:
  _target_: monai_gen.handlers.BestWeights
  _disabled_: $@student_evaluator is None or not (@keep_best or @patience)
  keep: "@keep_best"
  patience: "@patience"

student_checkpointer:
  _target_: monai_gen.handlers.Checkpointer
  folder: $Path(@output_dir, 'checkpoints/student')
  every_steps: $@recipe.checkpoint_interval
  every_seconds: $@recipe.checkpoint_seconds
  keep: $@recipe.keep_checkpoints

student_export:
  _target_: monai_gen.handlers.ModelExport
  save: $@model.save_student
  network: "@student_trained"
  data: $[*map(@trajectory_cache.facts, @split_requests.train)]

student_trainer:
  _target_: monai_gen.engines.StudentTrainer
  denoiser: "@student_trained"
  loss_function: l1
  variety_weight: 2   # against regression to the mean; 0 is off, and a quarter faster
  roi: {_target_: monai_gen.losses.RoiWeights, labels: "@roi_ids", weight: 10}
  train_data_loader: "@student_loader"
  optimizer: "@student_optimizer"
  loss_terms: "@student_loss_terms"
  max_steps: "@student_length"
  device: "@device"
  precision: "@precision"
  compile: "@compile"
  seed: "@seed"
  train_handlers:
    - $monai_gen.handlers.ProgressBar('student')
    - $@student_evaluator and monai_gen.handlers.Validation(@student_evaluator, interval=@recipe.validation_interval)
    - $monai_gen.handlers.TensorBoardCurves(Path(@output_dir, 'logs/student'))
    - ["@student_best", "@student_preview", "@train_handlers", "@student_handlers"]
    - ["@student_checkpointer", "@student_export"]

# === The light_decoder stage
light_decoder_trained: $@model.start_light_decoder(@recipe.student_channels)

light_decoder_patches:
  _target_: monai_gen.generation.taught_patches.DecodedPatches
  cache: "@trajectory_cache"
  requests: "@decoded_requests"
  patch_size: [16, 16, 16]   # in latent voxels
  few_shapes: "@compile"
  seed: "@seed"

light_decoder_validation_patches:
  _target_: monai_gen.generation.taught_patches.DecodedPatches
  cache: "@trajectory_cache"
  requests: "@validation_requests"
  patch_size: [16, 16, 16]   # in latent voxels
  seed: "@seed"

light_decoder_loader:
  _target_: monai_gen.data.TrainingLoader
  dataset: "@light_decoder_patches"
  batch_size: $@batch_size or 1
  accumulation_steps: "@accumulation_steps"
  num_workers: $@recipe.num_workers
  seed: "@seed"

light_decoder_length: $@max_steps or @recipe.light_decoder_steps

light_decoder_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@recipe.optimizer, @light_decoder_trained.parameters(), @learning_rate or @recipe.light_decoder_learning_rate)
  schedule: $monai_gen.engines.WarmupDecay(@light_decoder_length, @recipe.warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: $@recipe.max_grad_norm
  ema_decay: $@recipe.ema_decay

light_decoder_evaluator:
  _target_: monai_gen.engines.distillation.LightDecoderEvaluator
  autoencoder: "@light_decoder_trained"
  codec: $@model.teacher.latent_scaling()
  val_data_loader: $validation_loader(@light_decoder_validation_patches)
  weights: "@light_decoder_optimizer"
  device: "@device"
  precision: "@precision"

light_decoder_preview:
  _target_: monai_gen.handlers.preview.LightDecoderPreview
  folder: $Path(@output_dir, 'previews/light_decoder')
  datasets: ["@light_decoder_validation_patches"]
  manifest: $@model.base_manifest
  interval: $@recipe.preview_interval
  count: "@num_previews"

light_decoder_best:
  _target_: monai_gen.handlers.BestWeights
  _disabled_: $@light_decoder_evaluator is None or not (@keep_best or @patience)
  keep: "@keep_best"
  patience: "@patience"

light_decoder_checkpointer:
  _target_: monai_gen.handlers.Checkpointer
  folder: $Path(@output_dir, 'checkpoints/light_decoder')
  every_steps: $@recipe.checkpoint_interval
  every_seconds: $@recipe.checkpoint_seconds
  keep: $@recipe.keep_checkpoints

light_decoder_export:
  _target_: monai_gen.handlers.ModelExport
  save: $@model.save_light_decoder
  network: "@light_decoder_trained"
  data: null

light_decoder_trainer:
  _target_: monai_gen.engines.DistillationTrainer
  student: "@light_decoder_trained"
  codec: $@model.teacher.latent_scaling()
  spectral_weight: $@recipe.spectral_weight
  train_data_loader: "@light_decoder_loader"
  optimizer: "@light_decoder_optimizer"
  loss_terms: "@light_decoder_loss_terms"
  max_steps: "@light_decoder_length"
  device: "@device"
  precision: "@precision"
  compile: "@compile"
  seed: "@seed"
  train_handlers:
    - $monai_gen.handlers.ProgressBar('light_decoder')
    - $@light_decoder_evaluator and monai_gen.handlers.Validation(@light_decoder_evaluator, interval=@recipe.validation_interval)
    - $monai_gen.handlers.TensorBoardCurves(Path(@output_dir, 'logs/light_decoder'))
    - ["@light_decoder_best", "@light_decoder_preview", "@train_handlers", "@light_decoder_handlers"]
    - ["@light_decoder_checkpointer", "@light_decoder_export"]

# === The compare stage
teacher_synthesizer:
  _target_: monai_gen.generation.Synthesizer
  denoiser: "@teacher_denoiser"
  codec: "@teacher_codec"
  inferer: "@inferer"
  intensity: $@model.base_manifest.intensity
  guidance: "@baked_guidance"
  body_label: $@model.base_manifest.labels.body
  clears_air: $@model.base_manifest.labels.clears_air
  precision: "@precision"
  cast: true

student_synthesizer:
  _target_: monai_gen.generation.Synthesizer
  denoiser: $@model.denoiser(@device, text_encoder=@sentence_encoder)
  codec: "@codec"
  inferer: $monai_gen.inferers.Sampler(num_steps=@model.manifest.sampling.num_steps, solver=@model.manifest.sampling.solver)
  intensity: $@model.manifest.intensity
  guidance: $@model.manifest.sampling.guidance
  body_label: $@model.manifest.labels.body
  clears_air: $@model.manifest.labels.clears_air
  precision: "@precision"
  cast: true

# The teacher, cut to the student's number of steps and without guidance.
cut_synthesizer:
  _target_: monai_gen.generation.Synthesizer
  denoiser: "@teacher_denoiser"
  codec: "@teacher_codec"
  inferer: $monai_gen.inferers.Sampler(num_steps=@num_calls, solver=@solver or @model.base_manifest.sampling.solver)
  intensity: $@model.base_manifest.intensity
  body_label: $@model.base_manifest.labels.body
  clears_air: $@model.base_manifest.labels.clears_air
  precision: "@precision"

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
  steps: "@segmenter_steps"
  learning_rate: 0.02
  patch_size: $@recipe.segmenter_patch_size
  transform: "@segmenter_augmentation"
  device: "@device"
  precision: "@precision"
  seed: "@seed"

comparison:
  _target_: monai_gen.evaluation.comparison.Comparison
  sides:
    teacher: {_target_: monai_gen.evaluation.comparison.ComparedModel, synthesizer: "@teacher_synthesizer", model: $@model.teacher}
    student: {_target_: monai_gen.evaluation.comparison.ComparedModel, synthesizer: "@student_synthesizer", model: "@model"}
    cut_teacher: {_target_: monai_gen.evaluation.comparison.ComparedModel, synthesizer: "@cut_synthesizer", model: $@model.teacher}
  measures:
    dice: {_target_: monai_gen.evaluation.comparison_measures.ComparedDice, recipe: "@segmenter_recipe", segmenter: "@segmenter"}
    lesions: {_target_: monai_gen.evaluation.comparison_measures.ComparedLesions, labels: "@roi_ids", max_width: 5}
    features:
      _target_: monai_gen.evaluation.comparison_measures.ComparedFeatures
      extractor: "@extractor"
      device: "@device"
      precision: "@precision"
    images: {_target_: monai_gen.evaluation.comparison_measures.ComparedImages}
  requests: "@split_requests"
  output_dir: "@output_dir"
  modality: "@modality"
  seed: "@seed"

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@masks"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
train: {trainer: {_target_: monai_gen.runner.Pipeline, max_epochs: null}, dataset: "@dataset", inferer: "@inferer"}
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
