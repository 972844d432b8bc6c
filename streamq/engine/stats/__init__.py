"""Rates, bottlenecks and the metrics endpoint."""
