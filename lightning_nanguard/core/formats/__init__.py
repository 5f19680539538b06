"""What is stored: callback state, incident folders and the tab's records."""
