"""Following non-finite values through a replay, from their origin."""
