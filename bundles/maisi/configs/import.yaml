# MAISI's published files to a model folder.
variant: rflow-ct         # rflow-ct, ddpm-ct, rflow-mr or rflow-mr-brain
weights_dir: null         # laid out as the hub repository is; null downloads
revision: null            # of the variant's hub repository; null is the pinned one
model_dir: $'models/' + @variant
autoencoder_file: null    # if the autoencoder is not under weights_dir
mask_model: false         # also the networks that generate masks (CT)
mask_model_version: null  # 1 or 2; null is 2 for rflow-ct and 1 for ddpm-ct, unless only the other is at hand
library: false            # also the mask library (CT)
library_dir: null         # where to unpack it; null is MODEL_DIR_masks
ignore_keys: []           # surplus tensors to leave out, by name or with *

imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]
run: ["@converted"]

converted:
  _target_: monai_gen.weights.import_maisi
  variant: "@variant"
  model_dir: "@model_dir"
  weights_dir: "@weights_dir"
  autoencoder_file: "@autoencoder_file"
  mask_model: "@mask_model"
  library: "@library"
  library_dir: "@library_dir"
  ignore_keys: "@ignore_keys"
  mask_model_version: "@mask_model_version"
  revision: "@revision"
