# The likelihood stage.

# === The likelihood stage: for each scan, a map of the model's surprise
likelihood_mapper:
  _target_: monai_gen.engines.tokens.LikelihoodMapper
  cases: $scan_cases(@model, @scans, modality=@modality)
  token_model: $@model.token_model(@device, text_encoder=@sentence_encoder)
  codec: "@codec"
  intensity: $@model.manifest.intensity
  grid: $@model.manifest.grid
  folder: $Path(@output_dir, 'likelihood')
  handlers: [$monai_gen.handlers.ProgressBar('likelihood')]
