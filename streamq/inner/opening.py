"""For a `start` of one's own that may be awaited, as `streamq.start` may."""

from streamq.client.opening import Opening

__all__ = ["Opening"]
