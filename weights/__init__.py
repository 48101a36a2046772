"""Checkpoint reading and writing. This package handles files and tensor names, and imports no model class."""
