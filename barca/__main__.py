"""`python -m barca`."""

from barca.client import main

main()
