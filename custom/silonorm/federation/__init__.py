"""What the server and a site do in a study, whichever engine carries their messages."""
