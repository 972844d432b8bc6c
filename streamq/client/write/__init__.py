"""A put, from the user's values to a committed unit."""
