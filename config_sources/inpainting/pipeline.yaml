# Learns lesions and how to fill a hidden region, edits held-out scans, and tests whether new lesions help a segmenter.
data: null
output_dir: output
preset: auto
roi_labels: $[] if @data else ['lesion']   # The lesions that the model learns to draw; empty is every label.
edit: insert
host_labels: $[] if @data else ['liver']
max_steps: null

#: use parts/data.yaml
#: use parts/autoencoder.yaml
#: use parts/conditioning.yaml
lesion_ids: $@roi_ids or [label for label in @dataset.labels if label]
scan_conditioner: {_target_: monai_gen.networks.conditioners.volumes.ScanConditioner, task: inpainting, latent_channels: $@model.latent_channels()}

hidden_regions:
  _target_: monai_gen.data.training.hidden_regions.HiddenRegions
  cache: "@scan_cache"
  lesions: "@lesion_ids"
  shares: {box: 0.3, label: 0.45, slab: 0.2, whole: 0.05}   # how often each kind of region is hidden

# === The lesions stage: where they lie, and their shapes and looks. Inserting them needs nothing else.
lesion_profile:
  _target_: monai_gen.weights.families.lesions.fit_lesions
  data: "@dataset"
  labels: "@lesion_ids"
  cache: $Path(@output_dir, 'cache/lesions')
  max_scans: 100

lesion_export: {_target_: monai_gen.weights.families.lesions.LesionExport, model: "@model", data: "@dataset", profile: "@lesion_profile"}

#: use parts/diffusion.yaml
#: use parts/generate_in_run.yaml
#: use parts/from_scans.yaml
#: use parts/optional_network.yaml
#: use parts/report_in_run.yaml
#: use parts/end_of_training.yaml
stages: $['autoencoder', 'encode', 'lesions', 'diffusion', 'generate'] + ['evaluate'] * (@edit == 'insert')
measures: $['lesions'] if @edit == 'insert' else ['intensity', 'spectrum', 'variety', 'masks', 'copies', 'autoencoder']
all_measures::lesions: {_target_: monai_gen.evaluation.lesions.LesionBenefit, recipe: "@segmenter_recipe", edit_options: "@requests::edit_options", num_scans: 100}
num_phantoms: 80
scans: "@held_out_cases"
recipe::family: inpainting
# An empty mask means "no lesion here", so it must never stand for a mask that was left out.
dropout: {modality: 0.1, mask: 0, scan: 0, text: 0, covariate: 0}
patch_extras: ["@hidden_regions"]
volume_conditioners: $[LabelConditioner(@lesion_ids, @model.factor()), @scan_conditioner] if @lesion_ids else [@scan_conditioner]
diffusion_trainer::hidden_weight: 30   # of the loss over the hidden region, beside 1 for what the model can copy
