"""What outlives the engine: durable streams and checkpoints."""
