# Steers by a sentence for each case, from the data list's `report` column. The phantoms have one.
text_column: report
default_guidance: {text: 2}
