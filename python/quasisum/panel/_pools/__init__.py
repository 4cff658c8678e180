"""Learning across series and horizons, from sums over scale-free rows."""
