"""Train BatchNorm networks across hospitals whose data differ."""
