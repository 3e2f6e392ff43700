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
STAGE_best::_disabled_: $@STAGE_evaluator is None or not (@keep_best or @patience or @recipe.keep_best_generator and len(@STAGE_validation_patches))
STAGE_best::keep: $@keep_best or @recipe.keep_best_generator
STAGE_best::earliest: $0 if @keep_best or @patience else 0.3   # well after the early U-Net, which sampling steers away from
