"""Finds the samples that are guilty of a fault."""
