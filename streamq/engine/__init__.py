"""The engine process: a catalog that does no I/O, and the server around it. It never imports torch."""
