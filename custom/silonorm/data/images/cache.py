# ALIAS
# ruff: noqa
# mypy: ignore-errors
from silonorm.data.check.reading import ExportReader
from silonorm.data.images.reader import PICTURES, SETTLED_NS, CachedImages, Entry

ImageCache, _init = lambda *given: given, ExportReader.__init__
ExportReader.store = property(lambda self: self.listing)
ExportReader.__init__ = lambda self, *a: _init(self, *(a if len(a) == 5 else (*a[0], PICTURES, *a[1:])))
