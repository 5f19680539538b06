"""`nanguard demo`: a small language model that meets each kind of trouble."""
