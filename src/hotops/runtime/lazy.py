"""`functools.cached_property` as it is from Python 3.12, with no lock.

Before that, one lock serves all instances. A launch that is being built may wait for a rehearsal, whose thread builds
another of the same class.
"""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance, owner=None):
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
