# What generation needs to start from real scans.

requests::scans: "@scans"
requests::label: "@label"
requests::lesion_mask: "@lesion_mask"
requests::interpolation_steps: "@interpolation_steps"
requests::source_contrasts: "@source_contrasts"
requests::target_contrasts: "@target_contrasts"
inferer::num_steps: $@num_steps or default_num_steps(@model.manifest, @num_samples)
requests::scan_values: "@scan_values"
requests::keep_mask: "@keep_mask"
requests::edit_options:
  kind: "@edit"
  lesions: "@edit_labels"
  hosts: "@host_labels"
  radius_mm: "@lesion_radius_mm"
  count: "@lesion_count"
  contrast: "@lesion_contrast"
  texture: "@lesion_texture"
  attempts: "@max_attempts"
  extension: "@extend_voxels"
  painter: profile   # or network
  blend: 2   # beyond the region and this many voxels, the scan stays as it is
  context: 32   # the voxels that the model sees around that
