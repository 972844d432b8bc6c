"""Finds where in their units the bytes of a plan's rows are."""
