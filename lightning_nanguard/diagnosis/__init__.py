"""Explaining: replaying a faulty step to find the op, line and sample behind it."""
