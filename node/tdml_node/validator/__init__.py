"""The validator: it holds jobs, hires servers, judges rounds, and sits on panels."""
