"""What a site allows a study to do. It is part of the site file, so the site has the last word."""

from silonorm.core.settings import Settings
from silonorm.privacy.settings import PrivacyPolicy


class SitePolicy(Settings):
    # Outside code, named as `package.module:Name`, is imported only if it is listed under its key.
    # None allows any other name.
    datasets: tuple[str, ...] | None = None
    # None allows every method that sends nothing about single images.
    methods: tuple[str, ...] | None = None
    # None allows the built-in models.
    models: tuple[str, ...] | None = None
    losses: tuple[str, ...] | None = None
    augmentations: tuple[str, ...] | None = None
    # None allows studies without noise.
    privacy: PrivacyPolicy | None = None
