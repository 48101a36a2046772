"""Named entities and other word labels."""
