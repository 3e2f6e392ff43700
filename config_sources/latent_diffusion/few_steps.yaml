# Distils base_model into a student that samples in a few network calls, with a light decoder. It needs no scans.
base_model: null   # The teacher: any 3D diffusion model that starts from masks or from nothing.
masks: null   # The masks that the teacher samples from, if it follows masks: a folder or a data list.
mask_split: null
output_dir: student
preset: tiny
num_calls: 2

stages: [student, light_decoder, compare]
segmenter_steps: $@recipe.segmenter_steps
extractor: facebook/dinov2-small
accept_changes: false
#: use parts/start.yaml

# === The model and the recipe
model: {_target_: monai_gen.weights.families.student.StudentModel, output_dir: "@output_dir", base_model: "@base_model", seed: "@seed"}
dataset: null

# Sizes, steps and rates, from the preset. To fix one, add it as an argument here, or give it as a flag.
recipe: {_target_: monai_gen.runner.plan_recipe, survey: null, preset: "@preset", family: few_steps}

#: use parts/sampling.yaml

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

#: use parts/guidance.yaml

baked_guidance: $@model.baked_guidance(@guidance)
student_process: $@model.student_process(@num_calls, @baked_guidance)
teacher_codec: $@model.teacher.codec(@device, encoder=@encoder, decoder=@decoder)
teacher_denoiser: $@model.teacher.denoiser(@device, text_encoder=@sentence_encoder)

inferer:
  _target_: monai_gen.inferers.Sampler
  num_steps: $@num_steps or @model.base_manifest.sampling.num_steps
  solver: $@solver or @model.base_manifest.sampling.solver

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

#: use parts/optimizer.yaml STAGE=student RATES=student NETWORK=student_trained
student_loader::batch_size: $@batch_size or 1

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

#: use parts/handlers.yaml STAGE=student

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
#: use parts/trainer.yaml STAGE=student OWN="@student_preview",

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

#: use parts/optimizer.yaml STAGE=light_decoder RATES=light_decoder NETWORK=light_decoder_trained
light_decoder_loader::batch_size: $@batch_size or 1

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

#: use parts/handlers.yaml STAGE=light_decoder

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
#: use parts/trainer.yaml STAGE=light_decoder OWN="@light_decoder_preview",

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

#: use parts/report_segmenter.yaml
segmenter_recipe::patch_size: $@recipe.segmenter_patch_size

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

#: use parts/end_of_training.yaml
dataset_dir: "@masks"
