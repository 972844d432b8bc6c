"""What `compat` and `integrations` need beyond the public API. They reach into the client only through this."""
