"""One module per command, with its request, its execution and its report."""
