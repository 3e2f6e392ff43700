# For each scan, a map of the model's surprise, under OUTPUT_DIR/likelihood. High values are unusual.
model_dir: output/model
output_dir: output
scans: null               # a scan, a folder or a data list

include: [latent_diffusion/configs/shared/common.yaml]
without: [num_steps, solver]
stages: [likelihood]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

model: $monai_gen.weights.ModelFolder.open(@model_dir)

likelihood_mapper:
  _target_: monai_gen.engines.LikelihoodMapper
  cases: $monai_gen.generation.scan_cases(@model, @scans, modality=@modality)
  token_model: $@model.token_model(@device, text_encoder=@sentence_encoder)
  codec: "@codec"
  intensity: $@model.manifest.intensity
  grid: $@model.manifest.grid
  folder: $@output_dir / 'likelihood'
  handlers: [$monai_gen.handlers.ProgressBar('likelihood')]

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
decoder: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
