# Writes a label map for each scan, as OUTPUT_DIR/NAME.nii.gz, on the scan's own grid.

# === Usual settings
model_dir: output/model     # The model folder.
scans: null   # The scans to label: a file, a folder or a data list.
output_dir: labels          # The folder that the results go to.

# === Further settings: the run
stages: [segment]           # The stages to run.
device: auto                # The device, such as cuda:1; auto takes CUDA, then MPS, then the CPU.
precision: auto             # The precision: auto, fp32, bf16 or fp16.

# === Further settings: data
image_pattern: null         # Where the scans lie under data, such as {patient}/{contrast}.nii.gz.
modality: null              # The modality, such as ct or mri_t1; null is the data's or the model's.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.segmentation.folder import SegmenterFolder
  - $from monai_gen.segmentation.labeller import LabelFolder
  - $from monai_gen.segmentation.scans import ScanSegmenter
  - $from monai_gen.segmentation.scans import cases_to_label

imports: []   # your own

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

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@scans"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
network_def: $@model.network()
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
