# Trains a model that fills a hidden region of a scan, then edits held-out scans. docs/steering.md explains it.
data: null                # null is phantoms
output_dir: output
preset: tiny
roi_labels: $[] if @data else ['lesion']   # the lesions that the model learns to draw; by default every label
region_shares: {box: 0.3, label: 0.45, slab: 0.2, whole: 0.05}   # how often each kind of region is hidden
hidden_weight: 30         # of the loss over the hidden region, beside 1 for what the model can copy
edit: insert              # or remove, or extend
host_labels: $[] if @data else ['liver']
num_phantoms: 80

presets:
  diffusion_steps: {tiny: 1000, small: 3500, maisi: 300000}

include: [latent_diffusion/configs/pipeline.yaml]
stages: [autoencoder, encode, diffusion, generate]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]

# An empty mask means "no lesion here", so it must never stand for a lesion that was left out.
mask_dropout: 0
condition_dropout: 0
scans: "@held_out_cases"
lesion_ids: $@roi_ids or [label for label in @dataset.labels if label]

scan_conditioner:
  _target_: monai_gen.networks.ScanConditioner
  task: inpainting
  latent_channels: $@model.latent_channels()

volume_conditioners: $[monai_gen.networks.LabelConditioner(@lesion_ids, @model.factor()), @scan_conditioner] if @lesion_ids else [@scan_conditioner]

patch_extras:
  - _target_: monai_gen.data.HiddenRegions
    cache: "@scan_cache"
    lesions: "@lesion_ids"
    shares: "@region_shares"
