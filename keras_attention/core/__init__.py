"""`attend()`, its paths, and the scope, masks and scores that it takes."""
