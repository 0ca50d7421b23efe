"""The text of prompts, which lives in templates/."""

from pathlib import Path

import jinja2

from cuco_ray import templating
from cuco_ray.search.blocks import unmarked
from cuco_ray.search.slow_path.listings import abridged

FOLDER = Path(__file__).parent / "templates"

_ENVIRONMENT = templating.environment(FOLDER)
_ENVIRONMENT.filters["unmarked"] = unmarked
_ENVIRONMENT.filters["abridged"] = abridged


def template(text: str) -> jinja2.Template:
    return _ENVIRONMENT.from_string(text)


def render(name: str, **values: object) -> str:
    return _ENVIRONMENT.get_template(name).render(values)
