"""How FLARE carries silonorm's messages."""
