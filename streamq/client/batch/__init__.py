"""What readers get: batches and their columns."""
