"""What crosses a network: keys, the encrypted control tunnel, and bulk connections. It imports no torch."""
