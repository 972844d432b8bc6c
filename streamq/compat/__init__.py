"""Other systems' interfaces on streamq's engine. `transfer_queue` is public, and the other modules are private."""
