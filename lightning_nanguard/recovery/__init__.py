"""Acting: snapshots, rolling back, halting, the learning rate cut and the loss scale."""
