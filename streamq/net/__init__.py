"""What crosses a network: keys, the control tunnel and bulk connections. It imports no torch."""
