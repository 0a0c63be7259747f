"""The fitted deep GP."""
