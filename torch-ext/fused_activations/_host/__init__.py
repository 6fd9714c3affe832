"""What the package knows about its surroundings: versions, devices, and private names.

This is the only folder that touches a private name of torch or Triton. Each such name has a
substitute or a safe assumption, so that a release without it costs speed and nothing else.
"""

from . import versions  # noqa: F401  (It raises if torch is too old, before anything else can.)
