"""Files: volumes, tables, data lists and pictures."""
