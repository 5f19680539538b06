"""Edits of the user's source that a replay has tested. `Repairer` is the way in."""
