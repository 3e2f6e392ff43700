# What exchange.yaml wrote as npy, back to a model folder.
weights_dir: exported
model_dir: restored

imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]
run: ["$monai_gen.exchange.restore_model(@weights_dir, @model_dir)"]
