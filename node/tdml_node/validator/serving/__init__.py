"""A service, as its validator runs it and as a panel hears it."""
