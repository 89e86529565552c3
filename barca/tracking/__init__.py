"""What a step reads and writes: hooks in Python, and a watch on its system calls. Nothing here needs Ray."""
