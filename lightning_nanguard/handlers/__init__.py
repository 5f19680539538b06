"""Join the stages for what is not a healthy training step: trouble, bad data and the evaluation loops."""
