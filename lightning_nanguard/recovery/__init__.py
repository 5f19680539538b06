"""Acting: skipping, rolling back, halting and keeping ruined weights off the disk."""
