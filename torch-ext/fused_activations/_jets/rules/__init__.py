"""The rules, which compute torch's functions on jets. Importing each module fills the table."""

from . import elementwise, layers, products, structure  # noqa: F401
