# A trained model as a MONAI bundle with a model card, for the model zoo or Hugging Face. docs/sharing.md explains it.
model_dir: output/model
bundle_dir: bundle        # its last part is the bundle's name
report_file: null         # a report.json for the card; null is the one beside the model, if there is one
licence: null             # of the weights, such as cc-by-4.0; null is the base model's
licence_file: null        # its full text
authors: null
data_source: null         # where the training scans are from, and whom to credit

imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]
run: ["@packaged"]

packaged:
  _target_: monai_gen.sharing.package_model
  model_dir: "@model_dir"
  bundle_dir: "@bundle_dir"
  report_file: "@report_file"
  licence: "@licence"
  licence_file: "@licence_file"
  authors: "@authors"
  data_source: "@data_source"
