# Turns the NumPy arrays that exchange.yaml wrote back into a model folder.
weights_dir: exported
model_dir: restored

#: use parts/start.yaml

# === The work
restored: $restore_model(@weights_dir, @model_dir)

#: use parts/task.yaml TASK=restored
