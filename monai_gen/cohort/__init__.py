"""A synthetic cohort that can be shared, with the evidence for it."""
