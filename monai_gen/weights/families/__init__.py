"""For each family of models, what its training starts from and what it stores."""
