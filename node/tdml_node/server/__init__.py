"""The parameter server: it staffs one pipeline, relays between its stages, and commits for it."""
