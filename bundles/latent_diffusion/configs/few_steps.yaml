# A student of base_model that samples in a few network calls, with a light decoder, from no scans. It goes to
# OUTPUT_DIR/model. docs/few_steps.md is the manual, and shared/training.yaml has the trainers' other settings.
base_model: null          # the teacher: any 3D diffusion model that starts from masks or from nothing
output_dir: student
preset: tiny              # tiny, small, medium or maisi, to suit the teacher's size
num_calls: 2              # or 4, or 1

# What the teacher samples. A model that follows masks needs masks or mask_library.
masks: null               # a folder of label maps or a data list
mask_split: null          # of a data set with scans, only the masks of the teacher's training or held_out cases
mask_library: null
output_size: null         # without masks; null is the teacher's default
spacing: null
body_region: []
lesion_scale: null        # resize each lesion within this range, such as [0.6, 1.25]
lesion_shift_mm: 0
outline_from_scans: false
text: null                # null takes each mask's own column
covariate_values: {}
num_teacher_samples: <preset>

# How it samples, which the student then has baked in. null is the teacher's default, as for num_steps and solver.
modality_guidance: null
mask_guidance: null
text_guidance: null
covariate_guidance: null
early_guidance: null

student_steps: <preset>
student_batch_size: 1
student_learning_rate: <preset>
student_loss: l1
variety_weight: 2         # against regression to the mean; 0 is off, and a quarter faster
student_patch_size: null  # in latent voxels; null trains on whole samples
roi_weight: 10            # of the loss over roi_labels, which by default are the teacher's lesions

student_channels: <preset>           # of the light decoder, from the latent's level up
num_decoded_samples: <preset>        # of the teacher's samples, how many it trains on
light_decoder_steps: <preset>
light_decoder_batch_size: 1
light_decoder_learning_rate: <preset>
light_decoder_patch_size: 16         # in latent voxels
spectral_weight: 30

num_compared: <preset>    # samples of each side, from held-out masks
segmenter_steps: <preset>
segmenter_patch_size: <preset>

presets:
  num_teacher_samples: {tiny: 96, small: 800, medium: 1500, maisi: 4000}
  student_steps: {tiny: 400, small: 1500, medium: 10000, maisi: 20000}
  student_learning_rate: {tiny: 0.001, small: 7.0e-4, medium: 2.0e-4, maisi: 2.0e-5}
  student_channels: {tiny: [16], small: [32], medium: [64, 32], maisi: [128, 64]}
  num_decoded_samples: {tiny: 32, small: 96, medium: 200, maisi: 400}
  light_decoder_steps: {tiny: 500, small: 6000, medium: 20000, maisi: 100000}
  light_decoder_learning_rate: {tiny: 0.003, small: 0.003, medium: 1.0e-3, maisi: 2.0e-4}
  num_compared: {tiny: 16, small: 32, medium: 32, maisi: 32}

include:
  - shared/training.yaml
  - evaluate.yaml
  - {file: shared/trainer.yaml, STAGE: student}
  - {file: shared/trainer.yaml, STAGE: light_decoder}
# All that is about real scans.
without: [
  image_pattern, label_pattern, aliases,
  data, data_root, latents_dir, channels, label_names, label_order, drop_labels, label_bits, conditions, text_column,
  covariates, categorical, spatial_dims, target_spacing, ct_window, mr_percentiles, fold, group_by, num_phantoms,
  phantom_size, data_list, planned_recipe, recipe_planner, time_budget, step_planner, preview_guidance, by_scan_size,
  by_slice_size, samples, train_data, model_dir, measures, max_scans, false_alarms, real_scans, study, all_measures,
  evaluate_handlers, report,
]
stages: [student, light_decoder, compare]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

model:
  _target_: monai_gen.recipes.StudentModel
  output_dir: "@output_dir"
  base_model: "@base_model"
  seed: "@seed"

dataset: null

# The teacher's samples.
lesson_requests:
  _target_: monai_gen.generation.plan_teacher_requests
  teacher: $@model.teacher
  count: "@num_teacher_samples"
  held_out: "@num_compared"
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

lessons: $monai_gen.generation.TeacherRequests.of(@lesson_requests)
validation_lessons: $@lessons.held_out[:@max_validation_cases]
decoded_lessons: $@lessons.train[:@num_decoded_samples]

guidance:
  modality: "@modality_guidance"
  mask: "@mask_guidance"
  text: "@text_guidance"
  covariate: "@covariate_guidance"
  early: "@early_guidance"

baked_guidance: $@model.baked_guidance(@guidance)
student_process: $@model.student_process(@num_calls, @baked_guidance)
teacher_codec: $@model.teacher.codec(@device, encoder=@encoder, decoder=@decoder)
teacher_denoiser: $@model.teacher.denoiser(@device, text_encoder=@sentence_encoder)

inferer:
  _target_: monai_gen.inferers.Sampler
  num_steps: $@num_steps or @model.base_manifest.sampling.num_steps
  solver: $@solver or @model.base_manifest.sampling.solver

taught_cache:
  _target_: monai_gen.generation.TrajectoryCache
  folder: $@output_dir / 'cache/teacher'
  teacher: $@model.base_manifest
  inferer: "@inferer"
  process: "@student_process"
  modality: "@modality"
  seed: "@seed"

# Run alone, teach samples for both.
taught_stages: $[name for name in @stages if name in ('student', 'light_decoder')] or ['student', 'light_decoder']

teacher_sampler:
  _target_: monai_gen.engines.TeacherSampler
  requests: $@lessons.train * ('student' in @taught_stages) + @validation_lessons
  decoded: $@decoded_lessons + @validation_lessons if 'light_decoder' in @taught_stages and not @model.why_no_light_decoder() else []
  recorder:
    _target_: monai_gen.generation.TrajectoryRecorder
    taus: $@student_process.taus
    denoiser: "@teacher_denoiser"
    codec: "@teacher_codec"
    inferer: "@inferer"
    guidance: "@baked_guidance"
    precision: "@precision"
    cast: true
  manifest: $@model.base_manifest
  cache: "@taught_cache"
  modality: $@model.teacher.known_modality(@modality)
  seed: "@seed"
  handlers: [$monai_gen.handlers.ProgressBar('teach')]

# The student.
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

student_patches:
  _target_: monai_gen.generation.TrajectoryPatches
  cache: "@taught_cache"
  requests: $@lessons.train
  patch_size: "@student_patch_size"
  stride: $@student_trained.stride
  seed: "@seed"

student_validation_patches:
  _target_: monai_gen.generation.TrajectoryPatches
  cache: "@taught_cache"
  requests: "@validation_lessons"
  patch_size: "@student_patch_size"
  stride: $@student_trained.stride
  seed: "@seed"

student_evaluator:
  _target_: monai_gen.engines.StudentEvaluator
  denoiser: "@student_trained"
  val_data_loader: $monai_gen.data.validation_loader(@student_validation_patches)
  weights: "@student_optimizer"
  device: "@device"
  precision: "@precision"

student_preview:
  _target_: monai_gen.handlers.StudentPreview
  folder: $@output_dir / 'previews/student'
  datasets: ["@student_validation_patches"]
  manifest: $@model.base_manifest
  codec: "@teacher_codec"
  interval: "@preview_interval"
  count: "@num_previews"

student_export:
  _target_: monai_gen.handlers.ModelExport
  save: $@model.save_student
  network: "@student_trained"
  data: $[*map(@taught_cache.facts, @lessons.train)]

student_trainer:
  ...:
  _target_: monai_gen.engines.StudentTrainer
  denoiser: "@student_trained"
  loss_function: "@student_loss"
  own_starts: true
  variety_weight: "@variety_weight"
  roi: $monai_gen.losses.RoiWeights(@roi_ids, @roi_weight)

# The light decoder.
light_decoder_trained: $@model.start_light_decoder(@student_channels)

light_decoder_patches:
  _target_: monai_gen.generation.DecodedPatches
  cache: "@taught_cache"
  requests: "@decoded_lessons"
  patch_size: "@light_decoder_patch_size"
  seed: "@seed"

light_decoder_validation_patches:
  _target_: monai_gen.generation.DecodedPatches
  cache: "@taught_cache"
  requests: "@validation_lessons"
  patch_size: "@light_decoder_patch_size"
  seed: "@seed"

light_decoder_evaluator:
  _target_: monai_gen.engines.LightDecoderEvaluator
  autoencoder: "@light_decoder_trained"
  codec: $@model.teacher.latent_scaling()
  val_data_loader: $monai_gen.data.validation_loader(@light_decoder_validation_patches)
  weights: "@light_decoder_optimizer"
  device: "@device"
  precision: "@precision"

light_decoder_preview:
  _target_: monai_gen.handlers.LightDecoderPreview
  folder: $@output_dir / 'previews/light_decoder'
  datasets: ["@light_decoder_validation_patches"]
  manifest: $@model.base_manifest
  interval: "@preview_interval"
  count: "@num_previews"

light_decoder_export:
  _target_: monai_gen.handlers.ModelExport
  save: $@model.save_light_decoder
  network: "@light_decoder_trained"
  data: null

light_decoder_trainer:
  ...:
  _target_: monai_gen.engines.DistillationTrainer
  student: "@light_decoder_trained"
  codec: $@model.teacher.latent_scaling()
  spectral_weight: "@spectral_weight"

# The comparison. The cut teacher takes the student's number of steps, without guidance.
teacher_synthesizer:
  _target_: monai_gen.generation.Synthesizer
  denoiser: "@teacher_denoiser"
  codec: "@teacher_codec"
  inferer: "@inferer"
  intensity: $@model.base_manifest.intensity
  guidance: "@baked_guidance"
  body_label: $@model.base_manifest.labels.body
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
  precision: "@precision"
  cast: true

cut_synthesizer:
  _target_: monai_gen.generation.Synthesizer
  denoiser: "@teacher_denoiser"
  codec: "@teacher_codec"
  inferer: $monai_gen.inferers.Sampler(num_steps=@num_calls, solver=@solver or @model.base_manifest.sampling.solver)
  intensity: $@model.base_manifest.intensity
  body_label: $@model.base_manifest.labels.body
  precision: "@precision"

comparison:
  _target_: monai_gen.evaluation.Comparison
  sides:
    teacher: $monai_gen.evaluation.Side(@teacher_synthesizer, @model.teacher)
    student: $monai_gen.evaluation.Side(@student_synthesizer, @model)
    cut_teacher: $monai_gen.evaluation.Side(@cut_synthesizer, @model.teacher)
  measures:
    dice: {_target_: monai_gen.evaluation.ComparedDice, recipe: "@segmenter_recipe", segmenter: "@segmenter"}
    lesions: {_target_: monai_gen.evaluation.ComparedLesions, labels: "@roi_ids", max_width: 5}
    features:
      _target_: monai_gen.evaluation.ComparedFeatures
      extractor: "@extractor"
      size: "@extractor_size"
      device: "@device"
      precision: "@precision"
    images: {_target_: monai_gen.evaluation.ComparedImages}
  lessons: "@lessons"
  output_dir: "@output_dir"
  modality: "@modality"
  seed: "@seed"

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
decoder: {...}
encoder: {...}
evaluator: {...}
light_decoder_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
light_decoder_best: {...}
light_decoder_loader: {...}
light_decoder_loss_terms: {...}
light_decoder_optimizer: {...}
light_decoder_validation: {...}
segmenter_augmentation: {..., transforms: [{...}, {...}, {...}, {...}]}
segmenter_network: {..., norm: [{...}, {...}]}
segmenter_recipe: {...}
student_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
student_best: {...}
student_loader: {...}
student_loss_terms: {...}
student_optimizer: {...}
student_validation: {...}
train: {..., trainer: {...}}
