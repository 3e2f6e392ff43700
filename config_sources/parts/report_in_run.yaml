# The report at the end of a run.

measures: [intensity, spectrum, variety, masks, copies, autoencoder]
segmenter_steps: $@recipe.segmenter_steps
#: use parts/evaluate.yaml

# The scans that a sample must not be a copy of, and that the report compares it with.
real_scans:
  _target_: monai_gen.evaluation.real_scans.RealScans
  data: "@dataset"
  model: "@model"
  modality: "@modality"
  cache: $Path(@output_dir, 'cache/report')

study::samples: "@samples_dir"
study::strict: false
segmenter_recipe::steps: $@max_steps or @segmenter_steps
segmenter_recipe::patch_size: $@recipe.segmenter_patch_size
