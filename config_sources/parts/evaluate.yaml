# The evaluate stage.

extractor: facebook/dinov2-small

# === The evaluate stage: the report
real_scans:
  _target_: monai_gen.evaluation.real_scans.RealScans
  data: "@data"
  train_data: "@train_data"
  model: "@model"
  modality: "@modality"
  channels: "@channels"
  image_pattern: "@image_pattern"
  label_pattern: "@label_pattern"
  aliases: "@aliases"
  group_by: "@group_by"
  spatial_dims: "@spatial_dims"
  cache: $Path(@output_dir, 'cache/report')
  seed: "@seed"

study:
  _target_: monai_gen.evaluation.Study
  real: "@real_scans"
  samples: "@samples"
  max_scans: 200   # of each set; the search for copies and the segmenters take all
  seed: "@seed"

#: use parts/report_segmenter.yaml

all_measures:
  features:
    _target_: monai_gen.evaluation.realism.FeatureDistances
    extractor: "@extractor"
    encoder: "@encoder"
    decoder: "@decoder"
    device: "@device"
    precision: "@precision"
  intensity: {_target_: monai_gen.evaluation.realism.LabelIntensities}
  spectrum: {_target_: monai_gen.evaluation.realism.PowerSpectrum}
  variety: {_target_: monai_gen.evaluation.variety.Variety}
  masks: {_target_: monai_gen.evaluation.segmentation.MaskAgreement, recipe: "@segmenter_recipe", segmenter: "@segmenter"}
  copies: {_target_: monai_gen.evaluation.copying.Copies, false_alarms: 0.05}
  usefulness: {_target_: monai_gen.evaluation.segmentation.Usefulness, recipe: "@segmenter_recipe"}
  autoencoder: {_target_: monai_gen.evaluation.reconstruction.ReconstructionFidelity, encoder: "@encoder", decoder: "@decoder", device: "@device"}

report:
  _target_: monai_gen.evaluation.report.Report
  study: "@study"
  measures: "@all_measures"
  chosen: "@measures"
  output_dir: "@output_dir"
  handlers: []
