"""The study's `privacy:` key."""

from silonorm.settings import Settings


class PrivacySettings(Settings):
    pass
