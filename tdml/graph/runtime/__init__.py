"""Running a graph, in one process or over several ranks."""
