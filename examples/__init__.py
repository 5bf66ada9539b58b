"""A regular package, or one of the same name that a library installs would hide it."""
