"""A stream's samples, and the rows of units that they refer to."""
