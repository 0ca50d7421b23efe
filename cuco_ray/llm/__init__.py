"""Sources of replies. A new one is a class like `Source`, and its row in model/settings/llm.py's SCHEMES."""

import pkgutil

from cuco_ray.llm.replies import Source
from cuco_ray.model.settings.llm import LlmSettings


def open_source(settings: LlmSettings) -> Source | None:
    """None if the settings name no source."""
    return pkgutil.resolve_name(settings.scheme.source)(settings) if settings.url else None
