# Imports MAISI's published files as a model folder.
variant: rflow-ct
weights_dir: null
model_dir: $'models/' + @variant
mask_model: false
library: false

#: use parts/maisi_import.yaml
#: use parts/task.yaml TASK=converted
