"""State files: atomic writes, the archive format and its migrations."""
