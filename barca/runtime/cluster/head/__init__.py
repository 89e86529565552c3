"""What the run does on the head: joining, sizing, sending the project and inputs, taking results in."""
