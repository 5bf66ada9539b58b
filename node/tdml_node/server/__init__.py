"""The server: it staffs one pipeline, relays between its stages, and commits for it.

It holds parameters only in gradient mode.
"""
