"""Adapters between the public classes and the native engine."""
