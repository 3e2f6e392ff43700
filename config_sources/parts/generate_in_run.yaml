# The generate stage of a run that has trained the model.

#: use parts/generate.yaml
masks: $None if @generate_masks or @mask_library else @held_out_cases   # The masks; by default, the held-out cases'.
held_out_cases: $cases_of_run(@dataset, @mask_split or 'held_out', limit=@recipe.max_masks)
samples_dir: $Path(@output_dir, 'samples')
real_scans: {_target_: monai_gen.evaluation.real_scans.RealScans, data: "@dataset", model: "@model", modality: "@modality", cache: "$Path(@output_dir, 'cache/report')"}
