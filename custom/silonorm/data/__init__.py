"""Readers, partitions, the image cache and the checks on a site's data."""
