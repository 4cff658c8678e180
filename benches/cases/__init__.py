"""The benchmark cases, one module for each group. A baseline is imported only when it runs."""
