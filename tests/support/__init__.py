"""Fixtures and factories that the tests share."""
