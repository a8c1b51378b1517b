"""The server and a site, and the messages between them. Nothing here knows of FLARE."""

from silonorm.core.process import import_quickly

import_quickly("torch")
