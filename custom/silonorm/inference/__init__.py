"""A trained model in use: scoring and explaining new images, and formats that other programs read."""
