"""All that passes between the server and a site."""
