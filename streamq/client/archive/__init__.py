"""Export to Parquet, and import from Parquet and JSON Lines."""
