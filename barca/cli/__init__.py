"""The `barca` commands: arguments in, text out."""
