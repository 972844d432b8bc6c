"""Path drivers move a batch's bytes into its buffer. The driver protocol is provisional."""

from streamq.paths.driver import Copy, Declined, Offer, Pages, PathDriver, Pool, Route, Source, Target

__all__ = ["Copy", "Declined", "Offer", "Pages", "PathDriver", "Pool", "Route", "Source", "Target"]
