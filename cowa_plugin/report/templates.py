"""Render the HTML templates in this directory, with autoescaping."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from cowa_plugin.errors import escape_control_characters


def render_template(filename: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["printable"] = escape_control_characters
    return environment.get_template(filename).render(values)
