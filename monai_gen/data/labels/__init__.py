"""Label tables, vocabularies and edits of label maps."""
