"""The unit format (`format`, which needs no torch), and the codecs that fill it (`pack`, `values`)."""
