"""Handlers for the requests that need only one stream, or only a consumer's seat in it."""
