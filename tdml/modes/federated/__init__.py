"""Federated averaging: local SGD on rows that each trainer owns, and never hands over."""
