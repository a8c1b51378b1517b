"""Research only: read one data set and cut it into sites."""
