"""Each row runs its contenders side by side, and yields its figures."""
