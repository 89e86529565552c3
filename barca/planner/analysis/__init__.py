"""What Python source means, without running it: imports, names, effects, and the code that a step reaches."""
