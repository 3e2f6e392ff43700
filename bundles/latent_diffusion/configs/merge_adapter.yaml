# Merges a LoRA adapter into the base model that it was trained on, as a new model folder.

# === Usual settings
base_model: null            # A model folder to start from.
adapter: null               # The adapter.safetensors that a LoRA run wrote.
model_dir: merged           # The model folder.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.weights.adapter_file import merge_adapter

imports: []   # your own

# === The work
merged: $merge_adapter(@base_model, @adapter, @model_dir)

# === What MONAI's runner evaluates
run: [$monai_gen.runner.build('merged')]
