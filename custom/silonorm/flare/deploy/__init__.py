"""Job folders, POC mode and the administrator's side."""
