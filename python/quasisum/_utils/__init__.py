"""Argument validation, text formatting and optional imports."""
