"""The pieces that methods are made of."""
