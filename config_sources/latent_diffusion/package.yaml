# Packages a trained model as a MONAI bundle with a model card, for the model zoo or Hugging Face.
model_dir: output/model
bundle_dir: bundle
licence: null
licence_file: null
authors: null
data_source: null
report_file: null

#: use parts/start.yaml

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

#: use parts/task.yaml TASK=packaged
