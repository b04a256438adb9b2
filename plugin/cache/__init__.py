"""Who holds which part of the cache. Bookkeeping only: nothing here touches a device."""
