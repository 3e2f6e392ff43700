# Exports a model folder to files in MAISI's layout, which stock MONAI networks load strictly.
model_dir: output/model
weights_dir: exported

#: use parts/start.yaml

# === The work
exported: $export_maisi(@model_dir, @weights_dir)

#: use parts/task.yaml TASK=exported
