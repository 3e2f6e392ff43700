# Previews of samples, and the other handlers, for the stage STAGE.

STAGE_preview:
  _target_: monai_gen.handlers.preview.SamplePreview
  folder: $Path(@output_dir, 'previews/STAGE')
  datasets: ["@STAGE_validation_patches", "@STAGE_patches"]
  inferer: "@inferer"
  codec: "@codec"
  interval: $@recipe.preview_interval
  count: "@num_previews"

#: use parts/handlers.yaml STAGE=STAGE
