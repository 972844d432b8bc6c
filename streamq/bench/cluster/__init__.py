"""streamq across two hosts: `streamq bench cluster`.

The *far* host runs every server: streamq's catalog, TransferQueue's controller and storage, and the raw socket's.
The *near* host runs the reader, and owns the schedule. All systems stay up and take turns, so they share the noise.
"""
