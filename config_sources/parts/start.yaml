# What every config begins with. An import that a config does not use is left out of it.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.data.training.cache import ScanCache
  - $from monai_gen.data.training.loaders import validation_loader
  - $from monai_gen.data.training.pairs import DegradedScans
  - $from monai_gen.data.training.pairs import PairedScans
  - $from monai_gen.exchange.models import restore_model
  - $from monai_gen.exchange.networks import Networks
  - $from monai_gen.few_labels.cases import contents_of
  - $from monai_gen.few_labels.cases import run_of_split
  - $from monai_gen.few_labels.cases import synthetic_pairs
  - $from monai_gen.few_labels.cases import with_guessed_labels
  - $from monai_gen.few_labels.rounds import rival_start
  - $from monai_gen.few_labels.rounds import run_rounds
  - $from monai_gen.generation.contrasts import default_num_steps
  - $from monai_gen.generation.contrasts import roles_of
  - $from monai_gen.generation.planning import needs_controlnet
  - $from monai_gen.generation.provenance import cases_of_run
  - $from monai_gen.generation.scan_planning import scan_cases
  - $from monai_gen.generation.teacher_requests import TeacherRequests
  - $from monai_gen.losses.perceptual import SliceFeatureLoss
  - $from monai_gen.networks.conditioners.fields import TextEncoder
  - $from monai_gen.networks.conditioners.fields import conditioners_for_fields
  - $from monai_gen.networks.conditioners.masks import LabelConditioner
  - $from monai_gen.networks.conditioners.place import PositionConditioner
  - $from monai_gen.networks.conditioners.place import conditioners_for_stacks
  - $from monai_gen.nnunet.folder import DatasetFolder
  - $from monai_gen.segmentation.folder import SegmenterFolder
  - $from monai_gen.segmentation.folder import class_labels
  - $from monai_gen.segmentation.labeller import LabelFolder
  - $from monai_gen.segmentation.mixture import PairSource
  - $from monai_gen.segmentation.recipe import start_segmenter
  - $from monai_gen.segmentation.recipe import strides_for
  - $from monai_gen.segmentation.recipe import window_for
  - $from monai_gen.segmentation.scans import ScanSegmenter
  - $from monai_gen.segmentation.scans import cases_to_label
  - $from monai_gen.weights.adapter_file import merge_adapter
  - $from monai_gen.weights.maisi.exporting import export_maisi
imports: []   # your own
