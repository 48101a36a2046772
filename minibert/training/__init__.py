"""One training loop, and what each job feeds it."""
