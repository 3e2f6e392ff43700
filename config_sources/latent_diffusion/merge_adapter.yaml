# Merges a LoRA adapter into the base model that it was trained on, as a new model folder.
base_model: null
adapter: null
model_dir: merged

#: use parts/start.yaml

# === The work
merged: $merge_adapter(@base_model, @adapter, @model_dir)

#: use parts/task.yaml TASK=merged
