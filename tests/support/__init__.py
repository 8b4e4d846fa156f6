"""Helpers, drivers and fakes shared by the test modules."""
