"""What runs in users' processes. The public names are exported by `streamq`."""
