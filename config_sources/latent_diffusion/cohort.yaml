# From scans to new cases that can be shared, in OUTPUT_DIR/cohort, with evidence.html and evidence.json beside it.
# It trains as pipeline.yaml does, and goes on from a run of that config in the same output_dir.
data: null
output_dir: output
num_samples: 100   # Number of cases in the cohort.
output_format: nifti
preset: auto
modality: null
base_model: null
time_budget: null
covariates: []

#: use parts/pipeline.yaml
stages: [autoencoder, encode, diffusion, controlnet, mask_model, generate, cohort]
measures: [usefulness, anatomy, features, intensity, spectrum, variety]   # What the evidence has beside the attacks.
#: drop report

# Each case gets a mask, a size and covariates that are drawn for it. No setting leads to a patient's.
plan:
  _target_: monai_gen.generation.plan_samples
  _mode_: callable
  model: "@model"
  generate_masks: $@model.manifest.follows_masks
  spacing: $@spacing or @usual_spacing
  output_size: "@output_size"
  decoder: "@decoder"
  device: "@device"
  seed: "@seed"

usual_spacing: {_target_: monai_gen.cohort.candidates.shared_spacing, data: "@dataset"}
requests: $@plan(num_samples=@num_samples)
samples_dir: $Path(@output_dir, 'cache/candidates')
sample_folder: {_target_: monai_gen.generation.sample_folder.SampleFolder, path: "@samples_dir"}
generate_builds_on: {set of scans: $monai_gen.utils.files.content_checksum(@dataset.fingerprint())}

sample_generator:
  _target_: monai_gen.cohort.candidates.CandidateGenerator
  requests: "@requests"
  plan: "@plan"
  data: "@dataset"
  modality: $@model.known_modality(@modality)
  synthesizer: "@synthesizer"
  manifest: $@model.manifest
  folder: "@sample_folder"
  seed: "@seed"
  quality_check: "@quality_check"
  replace_changed: "@accept_changes"
  copy_guard: "@copy_guard"
  handlers: [$monai_gen.handlers.ProgressBar('generate'), "@generate_handlers"]

study::samples: $@selection.listed(@cohort_labels)

# The attacks come first, since a cohort that fails them needs no other measure.
all_measures:
  cohort_attack: {_target_: monai_gen.cohort.attacks.CohortAttack}
  model_attack:
    _target_: monai_gen.cohort.attacks.ModelAttack
    denoiser: "@sampling_denoiser"
    patches: "@attacked_patches"
    codec: $@model.latent_scaling()
    device: "@device"
    seed: "@seed"
  usefulness: {_target_: monai_gen.cohort.measures.CohortUsefulness, recipe: "@segmenter_recipe"}
  anatomy: {_target_: monai_gen.cohort.measures.MaskAnatomy}
  features: {_target_: monai_gen.cohort.measures.OnFewerScans, measure: "@feature_distances", max_scans: 64}
  intensity: {_target_: monai_gen.evaluation.realism.LabelIntensities}
  spectrum: {_target_: monai_gen.evaluation.realism.PowerSpectrum}
  variety: {_target_: monai_gen.evaluation.variety.Variety}

# === The cohort stage: the evidence, and the cohort if it fails no check
cohort_requirements: {_target_: monai_gen.cohort.requirements.check_requirements, _mode_: callable}   # Checked before any training.
selection: {_target_: monai_gen.cohort.candidates.Selection.of, folder: "@sample_folder", wanted: $len(@requests)}
cohort_labels: "${label: name for label, name in @dataset.label_names.items() if label in @dataset.labels and @use_controlnet}"
cohort_folder: {_target_: monai_gen.cohort.folder.CohortFolder, output_dir: "@output_dir", output_format: "@output_format"}

feature_distances:
  _target_: monai_gen.evaluation.realism.FeatureDistances
  extractor: "@extractor"
  encoder: "@encoder"
  decoder: "@decoder"
  device: "@device"
  precision: "@precision"

attacked_patches:
  _target_: monai_gen.data.LatentPatches
  _mode_: callable
  cache: "@latent_cache"
  patch_size: $@recipe.latent_patch_size
  stride: $@sampling_denoiser.stride
  labelled: "@use_controlnet"
  with_unlabelled: true
  reader: "@sampling_denoiser"
  seed: "@seed"

# A check fails if its whole interval is beyond its limit.
limits:
  _target_: monai_gen.cohort.checks.Limits
  most_area: 0.55
  most_hit_rate: 0.05
  most_error_ratio: 1.25
  least_usefulness: 0.8

evidence:
  _target_: monai_gen.cohort.evidence.Evidence
  study: "@study"
  selection: "@selection"
  measures: "@all_measures"
  chosen: "@measures"
  limits: "@limits"
  folder: "@cohort_folder"
  label_names: "@cohort_labels"
  public_base_model: "@public_base_model"
  output_dir: "@output_dir"
  handlers: []
