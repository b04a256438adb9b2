import pytest

import pagedcl

_caps = pagedcl.get_device().caps
# On Intel's CPU runtime these tests always run, and fail if it stops offering what the emulation needs.
needs_emulation = pytest.mark.skipif(
    not (_caps.is_cpu and "Intel" in _caps.driver), reason="the emulation runs on Intel's CPU runtime"
)
