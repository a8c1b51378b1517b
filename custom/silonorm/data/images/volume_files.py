# ALIAS
from functools import partial

from silonorm.data.images.reader import VOLUMES, Listing
from silonorm.data.images.store import is_nifti as is_nifti

VolumeStore = partial(Listing, reader=VOLUMES)
