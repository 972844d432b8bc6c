"""Each target has `seeds()`, and `run(data)`, which returns whether the input was accepted."""

TARGETS = (
    "control",
    "unit",
    "segment",
    "bulk_records",
    "bulk_requests",
    "bulk_answers",
    "inbox",
    "journal",
    "checkpoint",
    "reconciliation",
)
