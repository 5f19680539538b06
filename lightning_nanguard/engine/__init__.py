"""One training step from top to bottom, with every rule and action. It knows no trainer."""
