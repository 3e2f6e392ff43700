# Imports MAISI's published files as a model folder.

# === Usual settings
variant: rflow-ct           # The published model: rflow-ct, ddpm-ct, rflow-mr or rflow-mr-brain.
weights_dir: null   # MAISI's files, laid out as their repository is; null downloads them.
model_dir: $'models/' + @variant  # The model folder.
mask_model: false           # Also import MAISI's networks that generate masks.
library: false              # Also import MAISI's library of masks.

# === Further settings: mAISI
revision: null              # The revision of the variant's Hugging Face repository; null is the pinned one.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path

imports: []   # your own

# === The import, which is done once
converted:
  _target_: monai_gen.weights.maisi.importing.import_maisi
  variant: "@variant"
  revision: "@revision"
  weights_dir: "@weights_dir"
  model_dir: "@model_dir"
  mask_model: "@mask_model"
  mask_model_version: null   # 1 or 2; null is 2 for rflow-ct and 1 for ddpm-ct, unless only the other is at hand
  library: "@library"
  library_dir: null   # where the library is unpacked; null is MODEL_DIR_masks
  autoencoder_file: null   # if the autoencoder is not under weights_dir
  ignore_keys: []   # surplus tensors to leave out, by name or with *

# === What MONAI's runner evaluates
run: [$monai_gen.runner.build('converted')]
