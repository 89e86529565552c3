"""`barca debug`: one step, called under pdb in the user's own process. Nothing is recorded."""
