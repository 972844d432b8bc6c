"""Path drivers move a batch's bytes into its buffer. The driver protocol is provisional."""

from streamq.paths.driver import Copy, Offer, PathDriver, Route, Source, Target

__all__ = ["Copy", "Offer", "PathDriver", "Route", "Source", "Target"]
