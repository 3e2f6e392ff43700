# Writes a label map for each scan, as OUTPUT_DIR/NAME.nii.gz, on the scan's own grid.
model_dir: output/model
scans: null   # The scans to label: a file, a folder or a data list.
output_dir: labels

stages: [segment]
#: use parts/start.yaml

# === The segment stage
model: $SegmenterFolder.open(@model_dir)
dataset: $cases_to_label(@model, @scans, modality=@modality, image_pattern=@image_pattern)
inferer: $ScanSegmenter(@model, device=@device, precision=@precision)

labeller:
  _target_: monai_gen.segmentation.labeller.Labeller
  cases: "@dataset"
  segmenter: "@inferer"
  folder: $LabelFolder(@output_dir)
  handlers: [$monai_gen.handlers.ProgressBar('segment')]

#: use parts/end.yaml
dataset_dir: "@scans"
network_def: $@model.network()
