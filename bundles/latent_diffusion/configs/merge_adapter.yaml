# A base model and a LoRA adapter that was trained on it, to a new model folder.
base_model: null
adapter: null             # OUTPUT_DIR/adapter.safetensors of the run
model_dir: merged

imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]
run: ["$monai_gen.weights.merge_adapter(@base_model, @adapter, @model_dir)"]
