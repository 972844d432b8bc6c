"""Prometheus metrics, made from `stats()` at each scrape."""
