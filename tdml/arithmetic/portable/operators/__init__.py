"""The operators that a portable graph may name, with their gradients."""
