"""What clients, engines and stores say to each other."""
