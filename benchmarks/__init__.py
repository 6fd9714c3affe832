import sys

MEASURES_SONIC_MOE = sys.version_info >= (3, 12)  # It has no release for older Pythons.
