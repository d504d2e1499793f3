"""Checks an image or a Python environment, and keeps the receipts."""
