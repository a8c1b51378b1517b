"""The one training loop, and what feeds it. Nothing here knows of studies or sites."""
