"""Parts for veRL: `replay_buffer`, which does not poll, and `message_queue`, for `fully_async_policy`."""
