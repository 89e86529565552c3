"""The result of each command as a JSON document, the same for every way of asking."""
