# A model folder to files in MAISI's layout, which stock MONAI networks load strictly.
model_dir: output/model
weights_dir: exported

imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]
run: ["$monai_gen.weights.export_maisi(@model_dir, @weights_dir)"]
