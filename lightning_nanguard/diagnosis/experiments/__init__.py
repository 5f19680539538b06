"""Replays with one thing changed, which show what is to blame and what helps."""
