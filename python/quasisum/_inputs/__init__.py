"""Conversion of frames, dicts and series to arrays, aligned by name."""
