"""What a run will take, before it starts: timed on this machine, or counted for a GPU that is not here."""
