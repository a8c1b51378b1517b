"""Results for people: pages, tables and console lines."""
