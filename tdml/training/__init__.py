"""A round of training as a pure function: its data, its optimizer and its arithmetic."""
