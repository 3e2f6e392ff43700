# Packages a trained model as a MONAI bundle with a model card, for the model zoo or Hugging Face.

# === Usual settings
model_dir: output/model     # The model folder.
bundle_dir: bundle          # The bundle to write. The last part of the path is its name.
licence: null               # The weights' licence, such as cc-by-4.0; null is the base model's.
licence_file: null          # A file with the full text of the weights' licence.
authors: null               # The authors to name in the model card.
data_source: null           # Where the training scans are from, and whom to credit.
report_file: null           # A report.json for the model card; null is the one beside the model.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path

imports: []   # your own

# === The work
packaged:
  _target_: monai_gen.sharing.bundle.package_model
  model_dir: "@model_dir"
  bundle_dir: "@bundle_dir"
  report_file: "@report_file"
  licence: "@licence"
  licence_file: "@licence_file"
  authors: "@authors"
  data_source: "@data_source"

# === What MONAI's runner evaluates
run: [$monai_gen.runner.build('packaged')]
