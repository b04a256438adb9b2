"""`python -m pagedcl`."""

from pagedcl.cli import main

raise SystemExit(main())
