# Steers by numbers and categories in the data list's columns. Name your own; this one is the phantoms'.
covariates: [lesion_radius]
