"""Where units rest."""
