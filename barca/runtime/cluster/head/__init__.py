"""The head's side of a cluster run: joining, sending the project and inputs, and receiving results."""
