# A label map for each scan, as OUTPUT_DIR/NAME.nii.gz, on the scan's own grid.
model_dir: output/model
scans: null               # a scan, a folder or a data list
image_pattern: null       # where the scans are under scans, as a path with {patient}, {case}, {contrast} and *
output_dir: labels
modality: null            # null takes it from the scans or the segmenter
device: auto
precision: auto
segment_handlers: []      # your own

include: [latent_diffusion/configs/shared/common.yaml]
without: [seed, num_steps, solver, device_memory_gb, memory_limit_gb, scratch_dir, text_encoder, accept_changes, inferer, decoder, encoder, sentence_encoder, codec]
stages: [segment]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

model: $monai_gen.segmentation.SegmenterFolder.open(@model_dir)
network_def: $@model.network()

labeller:
  _target_: monai_gen.segmentation.Labeller
  cases: $monai_gen.segmentation.cases_to_label(@model, @scans, modality=@modality, image_pattern=@image_pattern)
  segmenter: $monai_gen.segmentation.ScanSegmenter(@model, device=@device, precision=@precision)
  folder: $monai_gen.segmentation.LabelFolder(@output_dir)
  handlers: [$monai_gen.handlers.ProgressBar('segment'), "@segment_handlers"]

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
evaluator: {...}
