"""Configuration, records, decisions, stored formats and wording. Nothing here imports torch."""
