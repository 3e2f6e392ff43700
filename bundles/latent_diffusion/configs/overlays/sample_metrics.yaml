# Validates the ControlNet on its samples, with the report's measures, in place of its loss.
controlnet_evaluator:
  _target_: monai_gen.engines.SampleEvaluator
  denoiser: "@controlnet_denoiser"
  codec: "@codec"
  inferer: "@inferer"
  val_data_loader: $validation_loader(@controlnet_validation_patches, max_cases=@recipe.max_validation_cases)
  weights: "@controlnet_optimizer"
  device: "@device"
  precision: "@precision"
  seed: "@seed"
  additional_metrics:
    fine_detail: {_target_: monai_gen.metrics.FineDetail}
    intensity_gap: {_target_: monai_gen.metrics.LabelIntensityGap}
    pairwise_ssim: {_target_: monai_gen.metrics.PairwiseSSIM, shape: "$@dataset.shapes[0]"}
