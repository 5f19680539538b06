"""Finds the samples that cause a fault."""
