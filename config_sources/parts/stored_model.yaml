# The start of a config that reads a model folder.

#: use parts/start.yaml

# === The model
model: $monai_gen.weights.ModelFolder.open(@model_dir)

#: use parts/sampling.yaml
