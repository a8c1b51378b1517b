"""Kinds of image that are not standard screening views."""

LeftOutKinds = tuple[str, ...]
