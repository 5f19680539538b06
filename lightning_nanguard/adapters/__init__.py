"""One for each kind of loop. An adapter translates its loop for the engine, and holds no rule."""
