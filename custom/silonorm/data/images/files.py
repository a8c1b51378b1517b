# ALIAS
from silonorm.data.images.preprocessing import read_header as read_header
from silonorm.data.images.preprocessing import read_picture as read_picture
from silonorm.data.images.store import NIFTI_SUFFIXES as NIFTI_SUFFIXES
from silonorm.data.images.store import SUFFIXES as SUFFIXES
from silonorm.data.images.store import ImageFile

read_content = lambda file: file.seek(0) or ImageFile("", lambda: file).read()  # noqa: E731
