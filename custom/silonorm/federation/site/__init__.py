"""What runs at a hospital. Start with `site.py`."""
