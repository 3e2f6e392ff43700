# Writes report.html and report.json, on samples from this package or any other.
model_dir: $None if @samples else 'output/model'
samples: null
data: null   # The real scans; null is those of the model's run.
train_data: null
output_dir: report
measures: [features, intensity, spectrum, variety, masks, copies, usefulness, autoencoder]

stages: [evaluate]
#: use parts/stored_model.yaml
model: $@model_dir and monai_gen.weights.ModelFolder.open(@model_dir)
#: use parts/evaluate.yaml
real_scans::cache: $Path(@report_cache or Path(@output_dir, 'cache'), 'report')
segmenter_recipe::folder: $Path(@report_cache or Path(@output_dir, 'cache'), 'segmenters')
segmenter_patch_size: 64   # in voxels
segmenter_recipe::patch_size: $monai.utils.ensure_tuple_rep(@segmenter_patch_size, 3)
#: use parts/end.yaml
dataset: "@data"
network_def: $@model and Networks.of(@model)
