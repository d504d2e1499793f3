"""Lets packages without a wheel into a solve, and works out what their builds need."""
