"""Convert files and Python sequences to token sequences and targets."""
