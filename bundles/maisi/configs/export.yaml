# Exports a model folder to files in MAISI's layout, which stock MONAI networks load strictly.

# === Usual settings
model_dir: output/model     # The model folder.
weights_dir: exported       # The folder of exported weights, or of MAISI's files.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.weights.maisi.exporting import export_maisi

imports: []   # your own

# === The work
exported: $export_maisi(@model_dir, @weights_dir)

# === What MONAI's runner evaluates
run: [$monai_gen.runner.build('exported')]
