"""How a client finds, starts and speaks to its engine."""
