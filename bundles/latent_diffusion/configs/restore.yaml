# Turns the NumPy arrays that exchange.yaml wrote back into a model folder.

# === Usual settings
weights_dir: exported       # The folder of exported weights, or of MAISI's files.
model_dir: restored         # The model folder.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.exchange.models import restore_model

imports: []   # your own

# === The work
restored: $restore_model(@weights_dir, @model_dir)

# === What MONAI's runner evaluates
run: [$monai_gen.runner.build('restored')]
